"""The values of one metric over a run."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_POINTS = 1000

# How far a run has come, by "step", "epoch" and "samples".
Position = Mapping[str, float | None]


class Point(NamedTuple):
    value: float
    step: float | None = None
    epoch: float | None = None
    samples: float | None = None


@dataclass
class Series:
    """`problem` says why a value could not be read. It is an error only if this is the metric asked for.

    `problem_is_past` says that a clear value came later, so that the last one is known. `note` is for the report.
    """

    name: str
    source: str
    percent: bool = False
    problem: str | None = None
    problem_is_past: bool = False
    note: str = ""
    values: "array[float]" = field(default_factory=lambda: array("d"))
    _points: dict[int, Point] = field(default_factory=dict)

    @property
    def points(self) -> list[Point]:
        """The curve. Of a long one, evenly spaced points and the last."""
        return list(self._points.values())

    def extend(self, values: Sequence[float], position_of: Callable[[int], Position]) -> None:
        """`position_of` is asked, in order, only for those indices of `values` that the curve keeps."""
        if not values:
            return
        first = len(self.values)
        self.values.extend(values)
        count = len(self.values)
        stride = 1 << ((count - 1) // _MOST_POINTS).bit_length()
        self._points = {index: point for index, point in self._points.items() if index % stride == 0}
        for index in sorted({*range(first + -first % stride, count, stride), count - 1}):
            self._points[index] = Point(self.values[index], **position_of(index - first))

    def rescale(self, indices: Iterable[int], divisor: float) -> None:
        for index in indices:
            self.values[index] /= divisor
        self._points = {index: point._replace(value=self.values[index]) for index, point in self._points.items()}
