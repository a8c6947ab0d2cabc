"""Whether a learning-rate schedule fits the run, from its length and the pace at which it is really stepped."""

import itertools
from typing import Any

from samerun._tensors import schedulers
from samerun.guard.faults import Fault

_MISFIT = 1.5


class ScheduleCheck:
    """Follows the scheduler until its pace is known, and then judges once."""

    def __init__(self, scheduler: Any, total_steps: int, processes: int) -> None:
        self._scheduler = schedulers.unwrapped(scheduler)
        self._total_steps, self._processes = total_steps, processes
        self._moves: list[tuple[int, float]] = []
        self._done = False

    def after_step(self, step: int) -> Fault | None:
        position = schedulers.ticks(self._scheduler)
        if self._done or position is None or (self._moves and position == self._moves[-1][1]):
            return None
        self._moves.append((step, position))
        # The first entry is not a move, and may lie anywhere between two.
        spans = [(b - a, there - here) for (a, here), (b, there) in itertools.pairwise(self._moves[1:])]
        if len(spans) < (1 if spans and spans[0][0] > 2 else 3):
            return None
        self._done = True
        # A step that loss scaling skipped moves the scheduler and not the optimizer, so take the slowest.
        return self._judge(min(moved / steps for steps, moved in spans))

    def _judge(self, pace: float) -> Fault | None:
        if pace <= 0:
            return None
        causes = {"the number of processes": self._processes, "the scheduler's pace": max(pace, 1 / pace)}
        end = schedulers.horizon(self._scheduler, limit=2 * self._total_steps * pace * max(causes.values()))
        if end is None:
            return None
        steps = end.position / pace
        ratio = max(steps / self._total_steps, self._total_steps / steps)
        if ratio < _MISFIT:
            return None
        # People cut a run short, or hold a floor, on purpose. A misfit by the process count or the pace is no accident.
        cause = next((name for name, factor in causes.items() if abs(ratio / factor - 1) < 0.1), None)
        ends_early = steps < self._total_steps
        if cause is None and not (ends_early and end.is_final):
            return None
        harm = "it ends early" if ends_early else "it never finishes decaying"
        return Fault(
            "schedule-horizon",
            f"the schedule lasts about {steps:.0f} optimizer steps and the run {self._total_steps}, so {harm}"
            + (f"; the factor between them is {cause}" if cause else ""),
        )
