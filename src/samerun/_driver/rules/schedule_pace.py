"""The scheduler advances at another rate per sample, or differently on different ranks.

Why it matters: the learning rate falls too soon or too late, or the replicas take different steps and part.
Usual cause: `scheduler.step()` inside `if rank == 0`, or for each micro-batch; a scheduler that Accelerate steps once
for each process; a plateau scheduler that is fed each rank's own metric.
Not reported: an equal share of the schedule for each share of the run, as where Accelerate steps it once for each
process and its length is set to match.
"""

import math

from samerun._core.findings import Finding
from samerun._driver.evidence.replicas import first_disagreement
from samerun._driver.evidence.schedules import Course, Pair, courses, pairs
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules._kit import NEEDS_REFERENCE, NEEDS_WHOLE_RUN, Outcomes, advice, named, side

ORDER = 31
TOPICS = ("pace",)
PART = "schedule"
EXPLAINS = ("schedule-horizon", "warmup-share", "learning-rate-changed")


def check(runs: Runs) -> Outcomes:
    if finding := _between_ranks(runs.candidate):
        yield finding
        return
    if runs.reference is None:
        yield NEEDS_REFERENCE
    for pair in pairs(runs):
        if pair.pace_differs and not pair.finished:
            yield NEEDS_WHOLE_RUN
        elif pair.pace_differs and not pair.shapes_agree and not _was_given_another_warmup(pair):
            yield _between_sides(pair)


def _was_given_another_warmup(pair: Pair) -> bool:
    """Only the warm-up differs, and not by what the pace would make of the reference's."""
    if not (pair.only_warmup_differs and (shares := pair.warmup_shares)):
        return False
    pace = (pair.tick_ratio or 0.0) / (pair.batch_ratio or 1.0)
    return not math.isclose(shares[1] * pace, shares[0], rel_tol=0.15, abs_tol=max(pace, 1) / pair.candidate.count)


def _between_ranks(run: Run) -> Finding | None:
    steps = first_disagreement(run, lambda step: step.rates)
    if steps is None:
        return None
    place = next(place for place, step in enumerate(steps) if step.rates != steps[0].rates)
    course = next(course for course in courses(run) if course.optimizer.id == steps[0].optimizer)
    other = run.replicas[place]
    series = {
        f"rank {stream.rank}": [[s.samples * run.width, s.rates[0]] for s in stream.steps_of(course.optimizer.id)[:512]]
        for stream in (run.first, other)
    }
    plateau = course.scheduler is not None and "Plateau" in course.scheduler.name
    return Finding(
        "schedule-pace",
        f"ranks use different learning rates from step {steps[0].count + 1:,} on",
        location=course.location,
        label="does not advance alike on every rank",
        evidence={
            f"rank {run.first.rank}": f"{steps[0].rates[0]:.3g} at that step",
            f"rank {other.rank}": f"{steps[place].rates[0]:.3g} at that step",
            "curves": [{"title": "learning rate", "x": "samples", "series": series}],
        },
        fix="average the metric over the ranks, and pass it to `scheduler.step` on every rank"
        if plateau
        else "advance the schedule on every rank: move `scheduler.step()` out of any block that only some ranks run",
    )


def _ticks(course: Course) -> str:
    ticks = max(step.ticks or 0 for step in course.steps)
    return f"{ticks:,} scheduler steps in {course.count:,} optimizer steps, ending at {course.rates[-1]:.3g}"


def _between_sides(pair: Pair) -> Finding:
    ticks = pair.tick_ratio or 0.0
    pace = ticks / (pair.batch_ratio or 1.0)
    own = pair.candidate
    fix = f"count the schedule in samples: multiply its milestones or period by {pace:.3g}"
    if not 0.75 < ticks < 1.33:
        fix = advice(
            own.run,
            "step the scheduler as the reference does: once for each optimizer step, or epoch, on every rank",
            accelerate=f"a prepared scheduler steps once for each process: {_stretching(pair, pace)}",
        )
    return Finding(
        "schedule-pace",
        f"the schedule advances {pace:.3g} times as fast per sample as on the reference",
        location=own.location,
        label="advances at another pace",
        evidence={
            side("reference", pair.reference.run): _ticks(pair.reference),
            side("candidate", own.run): _ticks(own),
            "curves": [pair.picture()],
        },
        fix=fix,
    )


def _stretching(pair: Pair, pace: float) -> str:
    """A length that is taken from the loader before it is sharded has already grown with the processes."""
    if pair.only_warmup_differs:
        return f"multiply only its warm-up by {pace:.3g}, since its length already fits the run"
    if pair.reference.warmup and pair.warmup_shares is None:
        return f"multiply only its length by {pace:.3g}, since its warm-up already fits the run"
    return f"multiply its warm-up and length by {pace:.3g}, or leave it out of `accelerator.prepare`"


def name(runs: Runs, gap: Gap) -> Finding:
    return named(
        "schedule-pace",
        gap,
        "advances at another pace",
        advice(
            runs.candidate,
            "step the scheduler once for each value of its metric, on every rank",
            accelerate="a prepared scheduler steps once for each process: leave this one out of `accelerator.prepare`",
        ),
    )
