"""Updates are computed, and then rounded away or overwritten.

Why it matters: bfloat16 keeps 8 bits, so a step below 1/256 of a weight leaves it where it was.
Usual cause: weights stored in 16 bits (`model.bfloat16()`, `XLA_USE_BF16`), or restored after each step; a sharded
optimizer whose tensors are sent from the wrong rank.
Not reported: steps at a learning rate near zero; autocast, which keeps weights in float32; frozen parameters.
"""

import itertools
import statistics

from samerun._core.findings import Finding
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


def _never_arrive(runs: Runs) -> list[str]:
    step = runs.replay.first_difference if runs.replay else None
    if step is None or step.gradients_differ:
        return []
    holdings = [{name for o in stream.optimizers.values() for name in o.holds} for stream in runs.candidate.replicas]
    owned = set.union(*holdings) - set.intersection(*holdings)
    return [tensor.name for tensor in step.updates if tensor.differs and not tensor.own and tensor.name in owned]


def _changed(course: Course) -> float | None:
    shares = [
        s.changed for s, rate in zip(course.steps, course.shape, strict=True) if s.changed is not None and rate > 0.3
    ]
    # A schedule inside the optimizer may be near zero at either end, so the best steps speak.
    return statistics.quantiles(shares, n=4)[2] if len(shares) >= 2 else None


def _is_undone(course: Course) -> bool:
    moved = [step for step in course.steps if step.weights is not None and (step.changed or 0) > 0.5]
    held = [course.run.first.weights.get(name) for name in course.optimizer.holds]
    whole = bool(held) and not any(weight is None or weight.sharded for weight in held)
    return whole and len(moved) >= 8 and len({step.weights for step in moved[1:]}) == 1
