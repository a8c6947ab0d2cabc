"""Observes a training process, and writes its record. It judges nothing, and changes no result."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from samerun.inject.imports import when_imported
from samerun.inject.intercept import together

_PARTS = (
    "collectives", "replicated", "weights", "samples", "draws", "steps", "graphs", "signatures", "evaluation", "ending",
)  # fmt: skip


def install(options: Mapping[str, Any]) -> None:
    """Record into `options["folder"]`, once the script imports torch.

    Under `check`, `options["checking"]` is true: a fault in the probe is then an error, and tracebacks go
    to the folder `options["diagnostics"]`.
    """

    def attach(torch: ModuleType) -> None:
        with together():
            from samerun.probe import recorder

            recorder.configure(options)
            for part in _PARTS:
                importlib.import_module(f"{__name__}.{part}").install()

    when_imported("torch", attach)
