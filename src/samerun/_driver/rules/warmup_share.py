"""Warm-up covers another share of the training samples.

Why it matters: with a larger global batch the same number of steps is more of the run, so less of it is spent at the
full learning rate.
Usual cause: warm-up is a fixed number of steps.
Not reported: a warm-up that is a share of the run; one that only moves because the whole schedule has a wrong length.
"""

from samerun._core.findings import Finding
from samerun._driver.evidence.schedules import Pair, pairs
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import NEEDS_REFERENCE, NEEDS_WHOLE_RUN, Outcomes, advice

ORDER = 33
PART = "schedule"
EXPLAINS = ("learning-rate-changed",)


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
    for pair in pairs(runs):
        if not pair.finished:
            if pair.reference.warmup != 0 or pair.candidate.warmup != 0:
                yield NEEDS_WHOLE_RUN
        elif shares := pair.warmup_shares:
            fixed_steps = abs((pair.reference.warmup or 0) - (pair.candidate.warmup or 0)) <= 1
            if fixed_steps or pair.only_warmup_differs:
                yield _finding(pair, *shares)


def _finding(pair: Pair, trusted: float, share: float) -> Finding:
    own, theirs = pair.candidate, pair.reference
    steps = max(round(trusted * own.count), 1) if trusted else 0
    ticks = round(own.ticks_per_step or 1)
    given = f" ({steps * ticks:,} of its own, as the scheduler is stepped {ticks} times in each)" if ticks > 1 else ""
    return Finding(
        "warmup-share",
        f"warm-up covers {share:.1%} of the run, against {trusted:.1%} on the reference",
        location=own.location,
        label="warms up for another share of the samples",
        evidence={"curves": [pair.picture()], "steps": steps},
        fix=f"warm-up is {own.warmup:,} of {own.count:,} steps here and {theirs.warmup:,} of {theirs.count:,} on the "
        f"reference; use {steps:,}{given}, or "
        + advice(
            own.run,
            f"make it a share of the run: `round({trusted:.3g} * total_steps)`",
            trainer=f"give `TrainingArguments` the share, {trusted:.3g}",
        ),
    )
