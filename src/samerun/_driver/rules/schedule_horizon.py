"""The schedule's length does not match the run's, so it ends early or never decays.

Why it matters: a run that stops at a high learning rate is left noisy, and one that reaches zero early stops learning.
Usual cause: a total number of steps that is worked out from the whole data set and the batch of one process.
A schedule inside an optimizer of the user's own is found from the size of its updates.
Not reported: a schedule that is cut short in the same way on both sides; one that follows a metric; at the same
global batch, a curve that differs in more than its length, which is `learning-rate-changed`.
"""

import dataclasses
import statistics

from samerun._core.findings import Finding
from samerun._driver.evidence.rates import only_length_differs
from samerun._driver.evidence.schedules import Course, Pair, pairs
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import NEEDS_REFERENCE, NEEDS_WHOLE_RUN, Outcomes, advice, side

ORDER = 32
PART = "schedule"
EXPLAINS = ("step-mismatch", "learning-rate-changed")
_PARTS = 8


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
    for pair in pairs(runs):
        if pair.follows_a_metric:
            continue
        if not pair.finished:
            yield NEEDS_WHOLE_RUN
        elif pair.reference.is_constant and pair.candidate.is_constant:
            yield from _inside_the_optimizer(pair)
        elif not pair.shapes_agree and not pair.only_warmup_differs:
            yield from _in_the_rates(pair)


def _in_the_rates(pair: Pair) -> Outcomes:
    ends = [f"the last of {c.count:,} steps is at {c.shape[-1]:.0%} of the peak rate" for c in pair.sides]
    finding = _finding(pair, pair.candidate.shape[-1] > pair.reference.shape[-1] + 0.03, ends, pair.picture())
    if only_length_differs(pair):
        yield finding
    elif not pair.rates_are_comparable:
        yield dataclasses.replace(
            finding,
            message="the learning rate takes another course over the run than on the reference",
            label="its length or its shape differs",
            fix=f"use the reference's factors, put its milestones at the same shares of the run, and {finding.fix}",
        )


def _update_profile(course: Course) -> list[float] | None:
    """The size of the updates in each part of the run, as a share of the largest."""
    parts: list[list[float]] = [[] for _ in range(_PARTS)]
    for step, progress in zip(course.steps, course.progress, strict=True):
        if step.update is not None:
            parts[min(int(progress * _PARTS), _PARTS - 1)].append(step.update)
    sizes = [statistics.median(part) for part in parts if part]
    return [size / max(sizes) for size in sizes] if len(sizes) == _PARTS and max(sizes) else None


def _inside_the_optimizer(pair: Pair) -> Outcomes:
    theirs, own = map(_update_profile, pair.sides)
    if pair.candidate.optimizer.built_in or theirs is None or own is None:
        return
    # Updates also shrink as a model converges, at about the same time on both sides, and never to nothing.
    late = theirs[-1] < 0.15 and own[-1] > max(0.3, 4 * theirs[-1])
    early = max(own[-3:]) < 0.01 and min(theirs[-3:-1]) > 0.05
    if late or early:
        ends = [f"the last updates are {profile[-1]:.0%} of the largest" for profile in (theirs, own)]
        series = {
            name: course.points([step.update or 0.0 for step in course.steps])
            for name, course in zip(("reference", "candidate"), pair.sides, strict=True)
        }
        yield _finding(pair, late, ends, {"title": "size of the update", "x": "samples", "series": series})


def _finding(pair: Pair, too_long: bool, ends: list[str], picture: dict[str, object]) -> Finding:
    own, theirs = pair.candidate, pair.reference
    evidence: dict[str, object] = {side("reference", theirs.run): ends[0], side("candidate", own.run): ends[1]}
    for name, value in own.optimizer.settings.items():
        if theirs.optimizer.settings.get(name) == theirs.count and value != own.count:
            evidence["setting"] = f"`{name}` is {value:,g} here, for a run of {own.count:,} steps"
    length = own.steps[-1].ticks if own.ticks_per_step and own.ticks_per_step < 0.5 else None
    steps = f"{length + 1:,} scheduler steps" if length is not None else f"{own.count:,} optimizer steps"
    return Finding(
        "schedule-horizon",
        "the schedule is longer than the run, so the learning rate does not come down as far as on the reference"
        if too_long
        else "the schedule is shorter than the run, so the learning rate comes down too early",
        location=own.location,
        label="its length does not fit the run",
        evidence={**evidence, "curves": [picture]},
        fix=f"give the schedule the {steps} that the run takes: "
        + advice(
            own.run,
            "count the batches of the sharded loader, `epochs * len(loader) // accumulation`",
            accelerate="count the batches before `prepare` if the scheduler is prepared too, and after it if not",
            lightning="use `self.trainer.estimated_stepping_batches`",
        ),
    )
