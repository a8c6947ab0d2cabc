"""Compares the learning rate of every parameter group, step by step."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samerun._core.record import schema
from samerun._driver.evidence.drift import NO_DRIFT, Drift, allowed_drift, ticks_alike
from samerun._driver.evidence.schedules import Course, Pair

# A rate may be held in a float32 tensor.
ROUNDING = 1e-6
# What a schedule that computes each rate from the last leaves of a zero, as a share of its peak.
_RESIDUE = 1e-9
_TELLING_RATES = 3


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
