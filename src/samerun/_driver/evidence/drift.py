"""How far one schedule may lead or trail itself on the other side, through padding, rounding or a finer pace."""

import math
import statistics
from dataclasses import dataclass

from samerun._core.record import schema
from samerun._driver.evidence.epochs import training_loaders
from samerun._driver.evidence.schedules import Course, Pair

# As far as the means of batches that vary in size count as equal.
_VARYING_BATCHES = 1.25


@dataclass(frozen=True)
class Drift:
    """A candidate's step matches the reference's at `low` to `high` times its number, give or take `steps`.

    A schedule that is fixed in steps does not stretch at all, and one that is a share of the run stretches with it.
    """

    low: float = 1.0
    high: float = 1.0
    steps: float = 0.0
    # Where only a finer pace lets it drift: the share of a step that all but one of its ticks make.
    within_a_step: float | None = None

    def span(self, count: int) -> tuple[int, int]:
        """The first and the last of the reference's steps that the candidate's step `count` may stand for."""
        return math.floor((count + 1) * self.low - 1 - self.steps), math.ceil((count + 1) * self.high - 1 + self.steps)


NO_DRIFT = Drift()


def allowed_drift(pair: Pair) -> Drift:
    paces = _paces(pair)
    finer = max(paces) / min(paces) if min(paces) > 0 and not ticks_alike(pair) else 1.0
    stretches = [1.0, *_pass_stretches(pair, finer > 1)]
    if pair.finished:
        stretches.append(pair.reference.count / pair.candidate.count)
    if any(len(set(course.batches)) > 3 for course in pair.sides) and not _has_equal_batches(pair):
        stretches += [1 / _VARYING_BATCHES, _VARYING_BATCHES]
    # A share of another length is rounded to another whole step.
    steps = float(min(stretches) < max(stretches)) + _skipped_updates(pair)
    within_a_step = 1 - 1 / finer if finer > 1 and not steps and min(paces) >= 1 else None
    if finer > 1:
        # A schedule may count from 0 or from 1, and rounds its lengths. Each is worth all but one of the finer ticks.
        steps += math.ceil(2 * (1 - 1 / round(finer, 1))) / min(*paces, 1.0)
    return Drift(min(stretches), max(stretches), steps, within_a_step)


def ticks_alike(pair: Pair) -> bool:
    theirs, own = _paces(pair)
    return 0.75 * theirs <= own <= 1.33 * theirs


def _paces(pair: Pair) -> tuple[float, float]:
    return pair.reference.ticks_per_step or 0.0, pair.candidate.ticks_per_step or 0.0


def _has_equal_batches(pair: Pair) -> bool:
    return all(one == two for one, two in zip(pair.reference.batches, pair.candidate.batches, strict=False))


def _pass_stretches(pair: Pair, paces_differ: bool) -> list[float]:
    """From a last batch that is padded or dropped, which changes the lengths that a script works out from a pass."""
    sources = [_first_pass(course) for course in pair.sides]
    lengths = [
        source.batches / _accumulation(course)
        for course, source in zip(pair.sides, sources, strict=True)
        if source and source.batches
    ]
    if not lengths:
        return []
    theirs, own = lengths[0], lengths[-1]
    if 0 < abs(theirs - own) <= 1:
        return [ratio(theirs) / other(own) for ratio in (_down, math.ceil) for other in (_down, math.ceil)]
    # A finer schedule is given the number of small batches, while it is stepped as if the last step were full.
    samples = sources[0].own_length if sources[0] else None
    if paces_differ and samples and (samples % (pair.reference.global_batch or 1) or theirs % 1):
        return [math.ceil(theirs) / _down(math.ceil(theirs) - 1), _down(math.ceil(theirs) - 1) / math.ceil(theirs)]
    return []


def _down(steps: float) -> int:
    return max(math.floor(steps), 1)


def _first_pass(course: Course) -> schema.Pass | None:
    loaders = training_loaders(course.run)
    return loaders[0][0].first.source if loaders else None


def _accumulation(course: Course) -> int:
    return statistics.median_low([step.micro_batches for step in course.steps if step.micro_batches] or [1])


def _skipped_updates(pair: Pair) -> int:
    """A loss scale skips an update that overflows, while the scheduler goes on. The next one has its batches too."""
    if all(one.ticks == two.ticks for one, two in pair.common_steps):
        return 0
    usual = [_accumulation(course) for course in pair.sides]
    return max(
        sum(max(step.micro_batches // size - 1, 0) for step in course.steps)
        for course, size in zip(pair.sides, usual, strict=True)
    )
