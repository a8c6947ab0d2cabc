"""Runs compiled code eagerly under `check`: compiling costs minutes, and hides the draws and modules inside."""

import sys
from collections.abc import Mapping
from typing import Any

from samerun.inject.intercept import Call, Layer, intercept


def _compile(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    # Unlike turning the compiler off, this keeps its wrapper, and so the names in checkpoints.
    if set_stance := getattr(sys.modules["torch"].compiler, "set_stance", None):
        set_stance("force_eager")
    return call(*args, **kwargs)


def install(options: Mapping[str, Any]) -> None:
    intercept("torch:compile", Layer.SANDBOX, _compile)
