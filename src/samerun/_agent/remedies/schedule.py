"""Gives each step the learning rate that a recorded run had after as many samples.

The rate is put in for the step alone, because most schedulers compute the next rate from the last.
"""

import bisect
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.loop import steps
from samerun._agent.loop.signals import PerReplica, position
from samerun._agent.recorder.recording import recorder
from samerun._agent.remedies import notes, progress, replicas
from samerun._core.remedies import Measured, Rates

_CODE = "the schedule"
# Padded shards make a run a little longer than its record.
_SPARE = 1.02


@dataclass
class _Course:
    """One optimizer's `Rates`, and how far it has come in them."""

    points: list[list[float]]
    batch: int
    whose: str
    samples: int = 0
    before_resume: int | None = None

    def rates_at(self, samples: float) -> list[float]:
        after = bisect.bisect(self.points, samples, key=lambda point: point[0])
        low, high = self.points[max(after - 1, 0)], self.points[min(after, len(self.points) - 1)]
        share = (samples - low[0]) / (high[0] - low[0]) if high[0] > low[0] else 0.0
        return [one + share * (two - one) for one, two in zip(low[1:], high[1:], strict=True)]


class _Schedule:
    def __init__(self, courses: list[Rates | None]) -> None:
        self._unclaimed = list(courses)
        self._courses = WeakIdKeyDictionary()
        self._own: list[tuple[Optimizer, list[float]]] = []

    def put_in(self, optimizer: Optimizer) -> None:
        if optimizer not in self._courses:
            given = self._unclaimed.pop(0) if self._unclaimed else None
            self._courses[optimizer] = given and _Course(given.points, given.batch, given.whose)
        course: _Course | None = self._courses[optimizer]
        if course is None:
            return
        samples = position().samples * replicas.width()
        batch, course.samples = samples - course.samples, samples
        if not samples or len(optimizer.param_groups) != len(course.points[0]) - 1:
            notes.could_not(_CODE, "samples cannot be counted, or the optimizer has other groups, so it is left alone")
            return
        if course.before_resume is None:
            course.before_resume = progress.steps_of(optimizer) * batch
            _tell(course, batch)
        middle = course.before_resume + samples - batch / 2
        if middle > _SPARE * course.points[-1][0] + max(batch, course.batch):
            notes.could_not(_CODE, "this run is longer than the recorded one, and goes on at the script's own rates")
            return
        self._own.append((optimizer, [float(group["lr"]) for group in optimizer.param_groups]))
        _set(optimizer, course.rates_at(middle))

    def take_out(self) -> None:
        while self._own:
            _set(*self._own.pop())


def _set(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


def _tell(course: _Course, batch: int) -> None:
    notes.changed(_CODE, f"each step takes {course.whose} learning rate, whatever rate the script logs")
    recorder().note("borrowed rates", "The remedy interpolates the rates, so they are compared by peak and shape.")
    if batch != course.batch:
        notes.could_not(
            "global-batch-changed", f"a step still covers {batch:,} samples, against {course.batch:,} on the reference"
        )


def install(measured: Measured) -> None:
    if courses := measured.schedule:
        schedule = PerReplica(lambda: _Schedule(courses))
        steps.gradients_ready.connect(lambda optimizer: schedule().put_in(optimizer))
        # After `stepped`, where the recorder reads the rate.
        steps.step_counted.connect(lambda: schedule().take_out())
