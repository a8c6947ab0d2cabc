"""Find out why a PyTorch script trains differently on more processes or another device."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samerun.api import Report, assert_same, check
    from samerun.errors import SamerunError

__all__ = ["Report", "SamerunError", "assert_same", "check"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # This package is imported into every process that samerun observes, so its API loads on first use.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("samerun.errors" if name == "SamerunError" else "samerun.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
