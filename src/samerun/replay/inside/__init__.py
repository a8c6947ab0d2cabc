"""The replay's part inside the script's processes."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported
from samerun.inject.intercept import together


def install(options: Mapping[str, Any]) -> None:
    """Follow the instructions in `options["file"]`, once the script imports torch."""

    def attach(torch: ModuleType) -> None:
        with together():
            from samerun.replay.inside import (
                calls,
                dealing,
                evaluations,
                float32,
                inputs,
                modes,
                noise,
                printing,
                rows,
                seeding,
                settings,
                stage,
                steps,
                tracing,
                weights,
            )

            stage.install(Path(options["file"]))
            # In this order, each listener sees what the earlier ones have made alike.
            parts = float32, seeding, dealing, modes, weights, rows, noise, inputs, evaluations, printing, tracing
            for part in (*parts, calls, settings, steps):
                part.install()

    when_imported("torch", attach)
