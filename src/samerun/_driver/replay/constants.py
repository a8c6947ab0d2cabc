"""Finds the calls that the two sides make with other constants in the traced step, or that only one of them makes."""

import collections
import math
import re
from dataclasses import dataclass
from typing import Any

from samerun._core.replay import Call, Report
from samerun._driver.compare.localisation import location
from samerun._driver.records.replayed import Gap, Topic

# Their whole numbers are sizes and places, which depend on the batch.
_SHAPING = re.compile(
    r"view|reshape|expand|repeat|__[gs]etitem__|narrow|chunk|split|size|unflatten|select|new_|zeros|ones|empty|full|eye"
    r"|arange|tensor|rand|to$|type|cpu|cuda|__format__|__repr__|__len__|dim$|numel|item|tolist|detach|clone|contiguous"
    r"|requires_grad_|backward|is_|__set__|__hash__|__iter__|unbind|__bool__|__float__|__int__|register_|untyped|stride"
    r"|_has_|data_ptr|element_size|float$|long$|numpy"
)
_ARITHMETIC = re.compile(r"_*(foreach_)?[ri]?(mul|div|truediv|true_divide|add|sub|floordiv)_*")


@dataclass
class Constant:
    """A call on each side that should be the same one. None where a side has no such call."""

    theirs: Call | None
    own: Call | None

    @property
    def call(self) -> Call:
        found = self.own or self.theirs
        assert found is not None
        return found

    @property
    def amendment(self) -> tuple[Call, dict[str, Any]] | None:
        if (
            self.own
            and self.theirs
            and self.own.name == self.theirs.name
            and self.own.scalars.keys() == self.theirs.scalars.keys()
        ):
            return self.own, self.theirs.scalars
        return None

    @property
    def is_of_counts(self) -> bool:
        """Only whole numbers differ, as they may with the size of a batch."""
        own, theirs = (set(side.scalars.items()) if side else set() for side in (self.own, self.theirs))
        return all(type(value) is int for _, value in own ^ theirs)

    def gap(self, topic: Topic, step: int, subject: str = "") -> Gap:
        call, where = self.call, f" {subject}" if subject else ""
        at, also = location(call.built_at or call.at, call.inside), location(call.at) if call.built_at else None
        if self.own and self.theirs and self.own.name == self.theirs.name:
            keys = [
                k
                for k in {**self.theirs.scalars, **self.own.scalars}
                if self.own.scalars.get(k) != self.theirs.scalars.get(k)
            ]
            named = [key for key in keys if not key.isdigit()]
            what = (
                f"`{named[0]}` of `{_name(call)}`{where} is"
                if len(keys) == 1 and named
                else f"`{_name(call)}`{where} gets"
            )
            own, theirs = (", ".join(_shown(side.scalars.get(key)) for key in keys) for side in (self.own, self.theirs))
            return Gap(topic, what, own, theirs, step, at, also)
        own, theirs = (_written(side) if side else "nothing like it" for side in (self.own, self.theirs))
        return Gap(topic, f"the step{where} calls", own, theirs, step, at, also)


def _name(call: Call) -> str:
    return re.sub(r"^__[ri]?(\w+)__$", r"\1", call.name).replace("truediv", "div")


def _shown(value: Any) -> str:
    return "its default" if value is None else f"{value:.6g}" if isinstance(value, float) else repr(value)


def _written(call: Call) -> str:
    numbers = [_shown(value) for key, value in call.scalars.items() if key.isdigit() and not isinstance(value, bool)]
    return f"`{_name(call)}({', '.join(['...', *numbers])})`" if numbers else f"`{_name(call)}`"


def _is_count(value: Any) -> bool:
    """As the number of processes, micro-batches or samples is, or one over it."""
    if isinstance(value, bool | str) or not value or not math.isfinite(value):
        return False
    return any(math.isclose(number, round(number), rel_tol=1e-9) for number in (value, 1 / value) if abs(number) >= 1)


def _telling(call: Call, same_layout: bool) -> dict[str, Any] | None:
    """The arguments that need not depend on how the batch is divided. None for a call that says nothing."""
    if _SHAPING.match(call.name):
        floats = {
            key: value for key, value in call.scalars.items() if isinstance(value, float) and not _is_count(value)
        }
        return floats if floats and call.name in ("full", "full_like", "new_full", "__setitem__") else None
    if not same_layout and call.phase != "model" and _ARITHMETIC.fullmatch(call.name):
        return None if any(map(_is_count, call.scalars.values())) else call.scalars
    return {key: value for key, value in call.scalars.items() if same_layout or key != "reduction"}


def differing(lead: list[Report], candidate: list[Report], same_layout: bool) -> list[Constant]:
    """In the candidate's order. Calls with other constants come before calls that one side lacks."""
    sides: list[dict[str, Call]] = [{}, {}]
    for found, reports in zip(sides, (lead, candidate), strict=True):
        for call in (call for report in reports for call in report.calls):
            if (scalars := _telling(call, same_layout)) is not None:
                rounded = {key: f"{value:.7g}" if isinstance(value, float) else value for key, value in scalars.items()}
                found.setdefault(repr((_name(call), call.module, rounded, bool(call.writes))), call)
    left: dict[tuple[str, str], list[Call]] = collections.defaultdict(list)
    for key, call in sides[0].items():
        if key not in sides[1]:
            left[_name(call), call.module].append(call)
    pairs, lone = [], []
    for call in (call for key, call in sides[1].items() if key not in sides[0]):
        others = left[_name(call), call.module]
        twin = next((other for other in others if _line(other) == _line(call)), next(iter(others), None))
        if twin is None:
            lone.append(call)
        else:
            others.remove(twin)
            pairs.append(Constant(twin, call))
    missing = [call for calls in left.values() for call in calls]
    for call in lone:
        twin = next((other for other in missing if (_line(other), other.module) == (_line(call), call.module)), None)
        if twin is not None:
            missing.remove(twin)
        pairs.append(Constant(twin, call))
    pairs += [Constant(call, None) for call in missing]
    return sorted(pairs, key=lambda pair: (pair.amendment is None, not (pair.own and pair.theirs)))


def _line(call: Call) -> int:
    return (call.built_at or call.at or ("", 0))[1]
