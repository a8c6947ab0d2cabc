"""The plain settings of the objects that make a batch. They prove nothing, but may say why its inputs differ."""

from types import CodeType, FrameType
from typing import Any

from samerun._agent.recorder import signed_parts
from samerun._agent.replay import stage

_LONGEST_VALUE = 48

_seen: set[CodeType] = set()


def note(*owners: Any) -> None:
    """Each keeps its first values, since a count goes on at another pace on the other side."""
    found: dict[str, list[str]] = {}
    for kind, members in signed_parts.within(*owners):
        for name, value in members.items():
            if not str(name).startswith("_") and len(shown := repr(value)) <= _LONGEST_VALUE:
                found.setdefault(f"{kind}.{name}", []).append(shown)
    stage.report.pipeline = {**{key: ", ".join(values) for key, values in found.items()}, **stage.report.pipeline}


def note_drawer(frame: FrameType) -> None:
    """A transform of the whole batch need not belong to the loader."""
    if frame.f_code not in _seen:
        _seen.add(frame.f_code)
        if frame.f_code.co_varnames[:1] == ("self",):
            note(frame.f_locals.get("self"))
