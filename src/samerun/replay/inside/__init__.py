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
            from samerun.replay.inside import dealing, float32, inputs, noise, rows, stage, steps, tracing, weights

            stage.load(Path(options["file"]))
            for part in (float32, dealing, weights, rows, noise, inputs, tracing, steps):
                part.install()

    when_imported("torch", attach)
