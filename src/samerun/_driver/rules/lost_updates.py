"""Updates are computed, and then rounded away, overwritten or skipped.

Why it matters: bfloat16 keeps 8 bits, so a step below 1/256 of a weight leaves it where it was.
Usual cause: weights stored in 16 bits (`model.bfloat16()`, `XLA_USE_BF16`), or restored after each step; a sharded
optimizer whose tensors are sent from the wrong rank; an overflow in float16 that no loss scale cures.
Not reported: steps at a learning rate near zero; autocast, which keeps weights in float32; frozen parameters; a
few steps that a `GradScaler` skips.
"""

import itertools
import statistics

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.evidence.schedules import Course, courses
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import Outcomes, listed

ORDER = 9
PART = "optimizer"
EXPLAINS = (
    "optimizer-mismatch",
    "init-mismatch",
    "evaluation-mismatch",
    "step-mismatch",
    "gradient-scale",
    "schedule-horizon",
)
_SIXTEEN_BITS = ("bfloat16", "float16")
# Each skipped step halves the scale, which begins at 2**16, and is later only a few halvings too large.
_FIRST_SEARCH, _LATER_SEARCH = 20, 10


def check(runs: Runs) -> Outcomes:
    if lost := _never_arrive(runs):
        stream = runs.candidate.first
        yield Finding(
            "lost-updates",
            f"the updates of {listed(lost)} are computed on one rank, and lost before the next step",
            location=stream.location(*(optimizer.step_site for optimizer in stream.optimizers.values())),
            label="steps only the tensors that this rank owns",
            evidence={"candidate": "at the next forward pass, a rank still has their old values"},
            fix="after the step, broadcast each tensor from the rank whose optimizer holds it",
        )
    references = courses(runs.reference) if runs.reference else []
    for own, theirs in itertools.zip_longest(courses(runs.candidate), references):
        if own is not None and (stuck := _overflowing(own, theirs)):
            yield stuck
            continue
        if own is None or (share := _changed(own)) is None:
            continue
        trusted = _changed(theirs) if theirs else None
        stream = own.run.first
        narrow = {stream.weights[name].dtype for name in own.optimizer.holds if name in stream.weights}
        location = stream.location(own.optimizer.site, own.optimizer.step_site)
        if share < 0.5 and (not narrow.isdisjoint(_SIXTEEN_BITS) or (trusted or 0) > share + 0.4):
            evidence = {"candidate": f"a step changes {share:.1%} of the weights that have a gradient"}
            if trusted is not None:
                evidence["reference"] = f"a step changes {trusted:.1%}" + (": the same fault" * (trusted < 0.5))
            yield Finding(
                "lost-updates",
                "most of each update is rounded away",
                location=location,
                label="its steps are smaller than the weights can hold",
                evidence=evidence,
                fix="keep the weights in float32, and use autocast for speed"
                + ("; do not set XLA_USE_BF16 or XLA_DOWNCAST_BF16" if own.run.device == "xla" else ""),
            )
        elif _is_undone(own):
            yield Finding(
                "lost-updates",
                "each update is overwritten before the next step",
                location=stream.location(own.optimizer.step_site, own.optimizer.site),
                label="changes the weights, but not for long",
                evidence={"candidate": "every step starts from the same weights"},
                fix="find what copies or loads weights between steps, such as a broadcast from a stale copy",
            )


def _skipped_in_a_row(course: Course | None) -> list[schema.Step]:
    """The longest stretch, unless it is a scaler's search for its first scale."""
    steps = course.run.first.steps_of(course.optimizer.id) if course else []
    stretches = [list(group) for skipped, group in itertools.groupby(steps, lambda step: step.skipped) if skipped]
    long = [one for one in stretches if len(one) >= (_FIRST_SEARCH if one[0] is steps[0] else _LATER_SEARCH)]
    return max(long, key=len, default=[])


def _overflowing(own: Course, theirs: Course | None) -> Finding | None:
    sides = [(side, course, _skipped_in_a_row(course)) for side, course in (("candidate", own), ("reference", theirs))]
    stuck = [(side, course, steps) for side, course, steps in sides if course and steps]
    if not stuck:
        return None
    side, course, steps = stuck[0]
    first, last = steps[0].count + 1, steps[-1].count + 1
    return Finding(
        "lost-updates",
        f"the {side}'s GradScaler skips {last - first + 1:,} steps in a row, from step {first:,} on",
        location=course.run.first.location(course.optimizer.step_site, course.optimizer.site),
        label="changes no weight while the gradient overflows",
        evidence={"reference": "has the same fault"} if len(stuck) > 1 else {},
        fix="find what overflows in float16, and compute it in float32; or use bfloat16",
    )


def _never_arrive(runs: Runs) -> list[str]:
    step = runs.replay.first_difference if runs.replay else None
    if step is None or step.gradients_differ:
        return []
    holdings = [{name for o in stream.optimizers.values() for name in o.holds} for stream in runs.candidate.replicas]
    owned = set.union(*holdings) - set.intersection(*holdings)
    return [tensor.name for tensor in step.updates if tensor.differs and not tensor.own and tensor.name in owned]


def _changed(course: Course) -> float | None:
    steps = (step for step, rate in zip(course.steps, course.shape, strict=True) if rate > 0.3 and not step.skipped)
    shares = [step.changed for step in steps if step.changed is not None]
    # A schedule inside the optimizer may be near zero at either end, so the best steps speak.
    return statistics.quantiles(shares, n=4)[2] if len(shares) >= 2 else None


def _is_undone(course: Course) -> bool:
    moved = [step for step in course.steps if step.weights is not None and (step.changed or 0) > 0.5]
    held = [course.run.first.weights.get(name) for name in course.optimizer.holds]
    whole = bool(held) and not any(weight is None or weight.sharded for weight in held)
    return whole and len(moved) >= 8 and len({step.weights for step in moved[1:]}) == 1
