"""Compares learning rates step by step, allowing for the drift that correct code has, and recognises two horizons."""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samerun._core.record import schema
from samerun._driver.evidence.epochs import training_loaders
from samerun._driver.evidence.schedules import Course, Pair

# As far as the means of batches that vary in size count as equal.
_VARYING_BATCHES = 1.25

# A rate may be held in a float32 tensor.
ROUNDING = 1e-6
# What a schedule that computes each rate from the last leaves of a zero, as a share of its peak.
_RESIDUE = 1e-9
_TELLING_RATES = 3

Points = list[tuple[float, float]]

# Shares of the peak rate.
_SLACK = 0.01
_BARELY_FALLEN = 0.1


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


class RateGap(NamedTuple):
    """`step` is the candidate's `Step.index`, and `group` its place among the candidate's groups."""

    step: int
    group: int
    reference: float
    candidate: float


class Series(NamedTuple):
    """One group's rates on both sides, at each of the side's recorded steps. A group that is not there yet has 0."""

    group: int
    reference: tuple[float, ...]
    candidate: tuple[float, ...]


def first_rate_gap(pair: Pair, factor: float = 1.0) -> RateGap | None:
    """Where the candidate's rate first leaves `factor` times the reference's, whatever set it.

    None also where `pair.rates_are_comparable` is false.
    """
    if not pair.rates_are_comparable:
        return None
    drift = allowed_drift(pair)
    by_tick = drift != NO_DRIFT and _ticks_by_epoch(pair)
    places = _matching_places(pair, by_tick)
    gaps = (next(_gaps(pair, one, factor, places, NO_DRIFT if by_tick else drift), None) for one in series(pair))
    return min(filter(None, gaps), default=None)


def series(pair: Pair) -> list[Series]:
    """Groups that repeat another's rates are left out. Where the sides group otherwise, only the highest is given."""
    theirs, own = (list(itertools.zip_longest(*(s.rates for s in c.steps), fillvalue=0.0)) for c in pair.sides)
    held = [course.optimizer.holds for course in pair.sides]
    is_reordered = held[0] != held[1] and sorted(held[0]) == sorted(held[1])
    if len(theirs) == len(own) and not is_reordered:
        groups = {rates: group for group, rates in reversed(list(enumerate(zip(theirs, own, strict=True))))}
        return sorted(Series(group, *rates) for rates, group in groups.items())
    if not theirs or not own:
        return []
    return [Series(own.index(max(own, key=max)), max(theirs, key=max), max(own, key=max))]


def may_follow_a_metric(pair: Pair) -> bool:
    """A record does not show what a script works out a rate from, where it sets it by hand."""
    return pair.follows_a_metric or any(map(_is_set_by_hand, pair.sides))


def _is_set_by_hand(course: Course) -> bool:
    return any(
        one.ticks == two.ticks and one.rates != two.rates[: len(one.rates)]
        for one, two in itertools.pairwise(course.steps)
    )


def _ticks_by_epoch(pair: Pair) -> bool:
    """Then equal ticks mean equal rates, however many steps an epoch has."""
    if not ticks_alike(pair) or any(_is_set_by_hand(c) or not 0 < (c.ticks_per_step or 0) <= 0.5 for c in pair.sides):
        return False
    return not pair.finished or pair.reference.steps[-1].ticks == pair.candidate.steps[-1].ticks


def _matching_places(pair: Pair, by_tick: bool) -> list[tuple[int, int]]:
    """Places in the reference's steps and in the candidate's."""

    def key(step: schema.Step) -> int | None:
        return step.ticks if by_tick else step.count

    theirs = {key(step): place for place, step in enumerate(pair.reference.steps)}
    return [(theirs[key(step)], place) for place, step in enumerate(pair.candidate.steps) if key(step) in theirs]


def _gaps(pair: Pair, rates: Series, factor: float, places: list[tuple[int, int]], drift: Drift) -> Iterator[RateGap]:
    curve = _Curve(pair.reference, [rate * factor for rate in rates.reference])
    residue = _RESIDUE * max(curve.rates)
    found = [(theirs, pair.candidate.steps[own], rates.candidate[own]) for theirs, own in places]
    matched = {rate for theirs, _, rate in found if abs(rate - curve.rates[theirs]) <= ROUNDING * abs(rate) + residue}
    # A finer schedule that ever moves exactly as the reference's counts its ticks alike, and has only rounding left.
    is_tight = drift.within_a_step is not None and len(matched) >= _TELLING_RATES
    for theirs, step, rate in found:
        slack = ROUNDING * abs(rate) + residue
        if abs(rate - curve.rates[theirs]) <= slack:
            continue
        if drift != NO_DRIFT and not (is_tight and curve.is_far(theirs, rate, drift.within_a_step or 0, slack)):
            low, high = curve.bounds(*drift.span(step.count))
            if low - slack <= rate <= high + slack:
                continue
        yield RateGap(step.index, rates.group, curve.rates[theirs], rate)


class _Curve:
    """What a schedule may do between and around the steps at which it was recorded."""

    def __init__(self, course: Course, rates: Sequence[float]) -> None:
        self.rates = rates
        self._counts = [step.count for step in course.steps]
        self._has_ended = course.run.finished or course.run.skimmed_to_end
        moves = [(place, two > one) for place, (one, two) in enumerate(itertools.pairwise(rates)) if one != two]
        self._turns = [place for (_, rose), (place, rises) in itertools.pairwise(moves) if rose != rises]

    def is_far(self, place: int, rate: float, share: float, slack: float) -> bool:
        """By more than that share of a step, on an even slope. A jump or a bend may come a whole step off."""
        if not 0 < place < len(self.rates) - 1 or self._counts[place + 1] - self._counts[place - 1] != 2:
            return False
        before, after = (self.rates[at + 1] - self.rates[at] for at in (place - 1, place))
        is_even = before != 0 and math.isclose(before, after, rel_tol=0.25)
        return is_even and abs(rate - self.rates[place]) > 1.1 * share * max(abs(before), abs(after)) + slack

    def bounds(self, first: int, last: int) -> tuple[float, float]:
        counts = self._counts
        start = max(bisect.bisect(counts, first) - 1, 0)
        end = min(bisect.bisect_left(counts, last), len(counts) - 1)
        # A cycle may come and go between the steps that a long run records.
        is_blind = len(self._turns) > 2 and counts[end] - counts[start] > end - start
        if is_blind or (last > counts[-1] and not self._has_ended):
            return -math.inf, math.inf
        turns = self._turns[bisect.bisect_left(self._turns, start) : bisect.bisect(self._turns, end)]
        seen = [self.rates[place] for place in (start, end, *turns)]
        # A peak may lie between two steps, and a finer schedule starts before the first and ends after the last.
        margin = max(seen) - min(seen) if turns or first < 0 or last > counts[-1] else 0.0
        return min(seen) - margin, max(seen) + margin


def only_length_differs(pair: Pair) -> bool:
    theirs, own = map(_fall, pair.sides)
    # A decay by a constant factor, in each step or at milestones, is not given a length.
    if len(theirs) < 3 or _is_geometric(theirs):
        return False
    if len(own) == 1:
        # It never falls. A peak near the end is a warm-up that has grown with the length.
        return own[0][0] > 0.75 * pair.candidate.count
    bottom = max(theirs[-1][1], own[-1][1])
    if 1 - bottom < _BARELY_FALLEN:
        return True
    # The times at which both have made a quarter and three quarters of their common fall give the stretch.
    levels = 1 - (1 - bottom) / 4, 1 - 3 * (1 - bottom) / 4
    (start, end), (own_start, own_end) = ([_time_at(fall, level) for level in levels] for fall in (theirs, own))
    slack = _SLACK + max(_bend(theirs), _bend(own)) / 4
    for time, share in own:
        matching = start + (time - own_start) * (end - start) / (own_end - own_start)
        if matching <= theirs[-1][0] and abs(share - _between(theirs, matching)) > slack:
            return False
    return True


def _fall(course: Course) -> Points:
    """From the peak until the rate rises again: each step that has a new rate, and that rate's share of the peak."""
    top = course.shape.index(max(course.shape))
    points: Points = [(course.steps[top].count, course.shape[top])]
    for step, share in zip(course.steps[top:], course.shape[top:], strict=True):
        if share > points[-1][1]:
            break
        if share < points[-1][1]:
            points.append((step.count, share))
    return points


def _is_geometric(fall: Points) -> bool:
    factors = [1 - two / one for (_, one), (_, two) in itertools.pairwise(fall[:8]) if one]
    return math.isclose(min(factors), max(factors), rel_tol=1e-7)


def _bend(fall: Points) -> float:
    """The largest change of slope, which says how far a straight line between two points may be off."""
    drops = [one - two for (_, one), (_, two) in itertools.pairwise(fall[:-1] if len(fall) > 3 else fall)]
    return max((abs(one - two) for one, two in itertools.pairwise(drops)), default=0.0)


def _time_at(fall: Points, share: float) -> float:
    return _between([(level, time) for time, level in reversed(fall)], share)


def _between(points: Points, x: float) -> float:
    after = min(max(bisect.bisect(points, x, key=lambda point: point[0]), 1), len(points) - 1)
    (x0, y0), (x1, y1) = points[after - 1], points[after]
    return y0 + (max(x, x0) - x0) * (y1 - y0) / (x1 - x0)
