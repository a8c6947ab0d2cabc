"""The learning rate differs from the reference's, although the global batch is the same.

Why it matters: scaling the rate with the number of processes is right only where the batch grows with them too.
Usual cause: `lr * world_size`, together with a batch that is divided among the processes.
Not reported: a rate that makes up exactly for the scale of SGD's gradient; a changed global batch, which has its own
code.
"""

import math

from samerun.evidence.gradients import is_compensated
from samerun.evidence.schedules import pairs
from samerun.findings import Finding
from samerun.record.run import Runs
from samerun.rules._kit import NEEDS_REFERENCE, NEEDS_WHOLE_RUN, Outcomes

ORDER = 34
PART = "schedule"


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
    for pair in pairs(runs):
        theirs, own = pair.reference, pair.candidate
        if not math.isclose(pair.batch_ratio or 0, 1) or is_compensated(runs.replay):
            continue
        # Two observations may end at different steps, with the rate still rising.
        common = math.inf if pair.finished else min(theirs.count, own.count)
        seen = [[step.rates for step in course.steps if step.count < common] for course in (theirs, own)]
        groups = [[max(rates) for rates in zip(*steps, strict=False)] for steps in seen]
        # A schedule that is stepped more finely on one side may pass its peak between two steps.
        slack = 1e-6 if theirs.is_constant or theirs.ticks_per_step == own.ticks_per_step else 0.1
        changed = [(one, two) for one, two in zip(*groups, strict=False) if not math.isclose(one, two, rel_tol=slack)]
        if changed and None in (theirs.warmup, own.warmup):
            yield NEEDS_WHOLE_RUN
        elif changed:
            yield Finding(
                "learning-rate-changed",
                f"the peak learning rate is {changed[0][1]:.3g}, against {changed[0][0]:.3g} on the reference, "
                "at the same global batch",
                location=own.run.first.location(own.optimizer.site),
                label="gets another learning rate",
                evidence={"curves": [pair.picture()]},
                fix=f"use {changed[0][0]:.3g}: a step covers {own.global_batch:,} samples on both sides",
            )
