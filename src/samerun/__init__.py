"""Find out why a PyTorch script trains differently on more processes or another device."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samerun._core.errors import SamerunError
    from samerun._driver.api import Report, assert_same, check, pin

__all__ = ["Report", "SamerunError", "assert_same", "check", "pin"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # This package is imported into every process that samerun observes, so its API loads on first use.
    if name == "SamerunError":
        from samerun._core.errors import SamerunError

        return SamerunError
    if name in __all__:
        from samerun._driver import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
