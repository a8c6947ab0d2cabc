"""Observes a training process, and writes its record. It judges nothing, and changes no result."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported
from samerun.inject.intercept import together


def install(options: Mapping[str, Any]) -> None:
    """Record into `options["folder"]`, once the script imports torch.

    Under `check`, `options["checking"]` is true: a fault in the probe is then an error, and tracebacks go
    to the folder `options["diagnostics"]`.
    """

    def attach(torch: ModuleType) -> None:
        with together():
            from samerun.probe import (
                collectives,
                draws,
                ending,
                evaluation,
                recorder,
                replicated,
                samples,
                steps,
                weights,
            )

            recorder.configure(options)
            for part in (collectives, replicated, weights, samples, draws, steps, evaluation, ending):
                part.install()

    when_imported("torch", attach)
