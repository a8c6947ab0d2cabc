"""Plain facts about a turn, such as a dropout rate. A run notes its own, and may then go on with the lead's."""

from collections.abc import Callable
from typing import Any

from samerun._agent.replay import saved_bytes, stage
from samerun._core.replay import Frame

_MOST_VALUES = 8

_turn = -1
_theirs: dict[str, list[Any]] | None = None


def _begin() -> dict[str, list[Any]]:
    global _turn, _theirs
    if _turn != stage.turn():
        _turn, stage.report.last_facts = stage.turn(), {}
        _theirs = None if stage.told.lead else saved_bytes.get_value(f"facts {_turn}")
    return stage.report.last_facts


def note(key: str, value: Any, where: Callable[[], Frame | None] = stage.here) -> Any:
    """Gives the value to go on with: `value` if the lead had it in this turn, or had none, and otherwise the lead's."""
    if not stage.in_range():
        return value
    values = _begin().setdefault(key, [])
    if value not in values and len(values) < _MOST_VALUES:
        values.append(value)
    if key not in stage.report.places and (frame := where()):
        stage.report.places[key] = frame
        if inside := stage.inside(frame):
            stage.report.places_inside[key] = inside
    theirs = _theirs.get(key) if _theirs else None
    return value if not theirs or value in theirs else theirs[-1]


def lead_lacks(key: str) -> bool:
    _begin()
    return _theirs is not None and stage.in_range() and key not in _theirs


def publish() -> None:
    table = _begin()
    if stage.told.lead:
        saved_bytes.put_value(f"facts {_turn}", table)


def close() -> int:
    """Ends the turn's table, and gives its place in the report."""
    table, tables = _begin(), stage.report.tables
    publish()
    stage.report.last_facts = {}
    for place in range(len(tables) - 1, max(len(tables) - 5, -1), -1):
        if tables[place] == table:
            return place
    tables.append(table)
    return len(tables) - 1
