"""What a script gets for a call that did not go out."""

from collections.abc import Iterator
from typing import Any, NoReturn


class Refused(RuntimeError):
    """Not an OSError, which libraries would retry."""


def refuse(what: str) -> NoReturn:
    raise Refused(
        f"samerun refused {what}, since a checked run must not change anything on a tracker or hub. "
        "Leave that step out for the check."
    )


class Unsent:
    """Takes whatever is logged to it. Fetching fails, since the script must not go on without what it asked for."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name.startswith(("get_", "download", "load")) or name == "save":
            return lambda *args, **kwargs: refuse(f"{name}() on something that was never sent")
        return Unsent()

    def __call__(self, *args: Any, **kwargs: Any) -> "Unsent":
        return Unsent()

    def __getitem__(self, key: object) -> "Unsent":
        return Unsent()

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __str__(self) -> str:
        return "unsent"
