"""Whether a learning-rate schedule fits the run, from its length and the pace at which it is really stepped."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

from samerun.guard.faults import Fault

_MISFIT = 1.5


@dataclass(frozen=True)
class Horizon:
    """The position at which a schedule has decayed. `is_final` if it is of no use past that."""

    position: int
    is_final: bool


def horizon(scheduler: Any, limit: float) -> Horizon | None:
    """None for a schedule with no end: a constant, a step decay, restarts, or a kind that is not known here."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return Horizon(scheduler.total_steps, True)
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        # Going on into the next period is a known way to get a cyclic schedule.
        return Horizon(scheduler.T_max, False)
    if isinstance(scheduler, lr_scheduler.PolynomialLR):
        return Horizon(scheduler.total_iters, True)
    if isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.end_factor < scheduler.start_factor:
        return Horizon(scheduler.total_iters, scheduler.end_factor == 0)
    if isinstance(scheduler, lr_scheduler.SequentialLR) and (last := horizon(scheduler._schedulers[-1], limit)):
        return Horizon(last.position + max(scheduler._milestones, default=0), last.is_final)
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        try:
            # A callable object may keep a state.
            return _search(copy.copy(scheduler.lr_lambdas[0]), limit)
        except Exception:
            return None
    return None


def _search(factor: Callable[[int], float], limit: float) -> Horizon | None:
    """Where a smooth decay first reaches its lowest value, if that is before `limit`."""

    def value(position: int) -> float:
        try:
            return float(factor(position))
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
            return float("nan")

    positions = sorted({round(1.02**power) for power in range(math.ceil(math.log(limit, 1.02)))})
    values = [value(position) for position in positions]
    peak = next((index for index, (now, then) in enumerate(itertools.pairwise(values)) if then < now), len(values))
    end = peak
    while end + 1 < len(values) and 0 < values[end] > values[end + 1]:
        end += 1
    # A step decay has too few slopes. One that only nears zero goes on for ever, or until it underflows.
    if end - peak < 4 or end + 1 == len(values) or 0 < values[end - 3] < 1e-6 * values[peak]:
        return None
    restarts = values[end + 1] - values[end] > 0.1 * values[peak]
    if restarts or values[end] > 0.5 * values[peak]:
        return None
    return Horizon(positions[end], is_final=not any(later > 0 for later in values[end:]))


class ScheduleCheck:
    """Follows the scheduler until its pace is known, and then judges once."""

    def __init__(self, scheduler: Any, total_steps: int, processes: int) -> None:
        # Accelerate wraps it.
        self._scheduler = getattr(scheduler, "scheduler", scheduler)
        self._total_steps, self._processes = total_steps, processes
        self._moves: list[tuple[int, float]] = []
        self._done = False

    def after_step(self, step: int) -> Fault | None:
        position = getattr(self._scheduler, "last_epoch", None)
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
        end = horizon(self._scheduler, limit=2 * self._total_steps * pace * max(causes.values()))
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
