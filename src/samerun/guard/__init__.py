"""Warn, inside a real job, of faults that leave it running and the model worse."""

import importlib
from typing import Any

from samerun.guard.faults import Fault, GuardWarning
from samerun.guard.watching import Guard, watch

# The callbacks import their frameworks, so they are loaded on first use and left out of `import *`.
__all__ = ["Fault", "Guard", "GuardWarning", "watch"]
_CALLBACKS = {"TrainerCallback": "trainer", "LightningCallback": "lightning"}


def __getattr__(name: str) -> Any:
    if name not in _CALLBACKS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_CALLBACKS[name]}"), name)
