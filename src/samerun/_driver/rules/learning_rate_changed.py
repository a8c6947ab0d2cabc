"""A learning rate differs from the reference's, at some step and in some group, although the global batch is the same.

Why it matters: scaling the rate with the number of processes is right only where the batch grows with them too, and
another decay, floor or warm-up trains another model.
Usual cause: `lr * world_size`, together with a batch that is divided among the processes; another `gamma`, milestone,
`eta_min` or warm-up factor.
Not reported: a rate that makes up exactly for the scale of SGD's gradient; a changed global batch, which has its own
code; the shift from a padded or dropped last batch, or from a scheduler that is stepped more finely with a length to
match. Where the rate follows a metric or is set by hand, records only show another first or peak rate.
"""

import dataclasses
import math

from samerun._core.findings import Finding
from samerun._driver.evidence.gradients import is_compensated
from samerun._driver.evidence.rates import (
    NO_DRIFT,
    ROUNDING,
    RateGap,
    Series,
    allowed_drift,
    first_rate_gap,
    may_follow_a_metric,
    series,
)
from samerun._driver.evidence.schedules import Pair, pairs
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import NEEDS_REFERENCE, Outcomes, Unchecked, named, related, side

ORDER = 34
PART = "schedule"
TOPICS = ("rate",)
# These are given their rates, and overwrite the optimizer's.
_SET_THE_PEAK = ("OneCycleLR", "CyclicLR")


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
    for pair in pairs(runs):
        if not pair.has_same_batch:
            yield Unchecked("rates are only compared at the same global batch", blocks_proof=False)
            continue
        is_scaled = is_compensated(runs.replay) and pair.reference.peak
        factor = pair.candidate.peak / pair.reference.peak if is_scaled else 1.0
        gap = first_rate_gap(pair, factor)
        if gap and (not may_follow_a_metric(pair) or gap.step == pair.candidate.steps[0].index):
            yield _finding(pair, gap, f"first differs at step {gap.step + 1:,}")
        elif (gap or not pair.rates_are_comparable) and (peak := _peak_gap(pair, factor)):
            yield _finding(pair, peak, f"has another peak, at step {peak.step + 1:,}")
        elif gap:
            # From the same weights, the replay compares the rates of steps that it can pair one to one.
            is_replayed = pair.follows_a_metric or allowed_drift(pair) == NO_DRIFT
            yield Unchecked(
                f"the rates part at step {gap.step + 1:,}, and may follow a metric", replay_settles=is_replayed
            )


def name(runs: Runs, gap: Gap) -> Finding:
    course = next(pairs(runs)).candidate
    gap = dataclasses.replace(gap, at=(course.location if course.scheduler else None) or gap.at)
    return named(
        "learning-rate-changed", gap, "gets other learning rates", f"set it as the reference does, to {gap.theirs}"
    )


def _peak_gap(pair: Pair, factor: float) -> RateGap | None:
    # Two observations may end at different steps, with the rate still rising.
    common = math.inf if pair.finished else min(course.count for course in pair.sides)
    seen = [sum(step.count < common for step in course.steps) for course in pair.sides]
    # A schedule that is shifted on one side may pass its peak between two steps.
    slack = ROUNDING if pair.reference.is_constant or allowed_drift(pair) == NO_DRIFT else 0.1
    for rates in series(pair):
        theirs, own = factor * max(rates.reference[: seen[0]]), max(rates.candidate[: seen[1]])
        if not math.isclose(theirs, own, rel_tol=slack):
            return RateGap(pair.candidate.steps[rates.candidate.index(own)].index, rates.group, theirs, own)
    return None


def _finding(pair: Pair, gap: RateGap, what: str) -> Finding:
    theirs, own = pair.sides
    rates = next(one for one in series(pair) if one.group == gap.group)
    trusted, found = _told_apart(gap.reference, gap.candidate)
    group = f" of parameter group {gap.group}" if any(len(step.rates) > 1 for step in own.steps) else ""
    scheduler = own.scheduler
    is_scaled = _is_scaled(rates)
    built_at = own.run.first.location(own.optimizer.site)
    is_schedulers = scheduler is not None and (not is_scaled or scheduler.name in _SET_THE_PEAK)
    location = own.location if is_schedulers or not built_at else built_at
    evidence = {
        side(name, course.run): f"starts at {values[0]:.3g}, peaks at {max(values):.3g}, "
        f"and is {values[-1]:.3g} at step {course.steps[-1].index + 1:,}"
        for name, course, values in (("reference", theirs, rates.reference), ("candidate", own, rates.candidate))
    }
    curves = {"reference": theirs.points(list(rates.reference)), "candidate": own.points(list(rates.candidate))}
    return Finding(
        "learning-rate-changed",
        f"the learning rate{group} {what}: {found} here, {trusted} on the reference, at the same global batch",
        location=location,
        label="sets other learning rates" if is_schedulers else "gets another learning rate",
        related=related((built_at, "sets the base rate"), (own.location, "schedules the rate"), besides=location),
        evidence={
            **evidence,
            "step": gap.step + 1,
            "group": gap.group,
            "curves": [{"title": f"learning rate{group}", "x": "samples", "series": curves}],
        },
        fix=f"use {max(rates.reference):.6g} as the peak rate{group}: a step covers {own.global_batch:,} samples on "
        "both sides"
        if is_scaled
        else _schedule_fix(pair, f"step {gap.step + 1:,} takes {trusted}"),
    )


def _is_scaled(rates: Series) -> bool:
    """The curve starts as much higher or lower as it peaks, so it is the base rate that differs."""
    starts = [next((rate for rate in values if rate), 0.0) for values in (rates.reference, rates.candidate)]
    peaks = max(rates.reference), max(rates.candidate)
    is_proportional = math.isclose(starts[0] * peaks[1], starts[1] * peaks[0], rel_tol=1e-3)
    return is_proportional and not math.isclose(*peaks, rel_tol=ROUNDING)


def _schedule_fix(pair: Pair, aim: str) -> str:
    theirs, own = (course.scheduler for course in pair.sides)
    if theirs and (own is None or own.name != theirs.name):
        return f"schedule the rate with `{theirs.name}`, as the reference does, so that {aim}"
    if own and theirs is None:
        return f"set the rate as the reference does, without `{own.name}`, so that {aim}"
    return (
        f"give {f'`{own.name}`' if own else 'the schedule'} the reference's rates, factors and milestones, so that "
        f"{aim}; where they come from the run's length, count the batches of the sharded loader"
    )


def _told_apart(one: float, two: float) -> tuple[str, str]:
    digits = next((digits for digits in range(3, 9) if f"{one:.{digits}g}" != f"{two:.{digits}g}"), 9)
    return f"{one:.{digits}g}", f"{two:.{digits}g}"
