"""The values of one metric over a run, and how metrics' names are compared."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_POSITIONS = {
    "step": "step|steps|global step|iter|iteration|it|update|updates|trainer global step",
    "epoch": "epoch|epochs",
    "samples": "samples|samples seen|seen samples|consumed samples|examples|examples seen|samples processed",
}
_POSITION_OF = {name: kind for kind, names in _POSITIONS.items() for name in names.split("|")}


class Point(NamedTuple):
    value: float
    step: float | None = None
    epoch: float | None = None
    samples: float | None = None


@dataclass
class Series:
    """`problem` says why the values could not be read. It is an error only if this is the metric asked for."""

    name: str
    source: str
    points: list[Point] = field(default_factory=list)
    percent: bool = False
    problem: str | None = None


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """`val/Top1_acc` and `Val top1 acc (%)` have the same words."""
    return tuple(re.findall(r"[^\W_]+", name.casefold()))


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    """The names that are `wanted`, or else those that end with it, as `eval_f1` ends with `f1`."""
    target, distinct = words(wanted), list(dict.fromkeys(names))
    exact = [name for name in distinct if words(name) == target]
    return exact or [name for name in distinct if words(name)[-len(target) :] == target]


def position_kind(name: str) -> str | None:
    """Whether a name says how far the run has come, and in what: "step", "epoch" or "samples"."""
    return _POSITION_OF.get(" ".join(words(name)).removeprefix("train "))


def collect(records: Iterable[Mapping[str, float]], source: str) -> list[Series]:
    """Turn log records into series. A step, epoch or count of samples holds until the next is logged."""
    found: dict[tuple[str, ...], Series] = {}
    position: dict[str, float] = {}
    for record in records:
        position.update({kind: value for name, value in record.items() if (kind := position_kind(name))})
        for name, value in record.items():
            if words(name) not in found:
                found[words(name)] = Series(name, source)
            found[words(name)].points.append(Point(value, **position))
    return list(found.values())


def listed(names: Sequence[str], most: int = 20) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(f"`{name}`" for name in names[:most]) + more
