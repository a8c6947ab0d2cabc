"""From the same outputs, the loss differs: other targets, terms or constants, from the start or later.

Why it matters: the candidate is trained towards something else.
Usual cause: another label smoothing or weight of a term; a term that starts at another step, or grows with the number
of processes.
Not reported: a loss that is a constant multiple of the reference's, which is `gradient-scale`; a mean over unequal
counts, which is `loss-weighting`.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import named, step_at

ORDER = 64
PART = "step"
TOPICS = ("loss",)
NEEDS = (_needs.STEPS_AGREE,)


def name(runs: Runs, gap: Gap) -> Finding:
    fix = f"use {gap.theirs}" if gap.confirmed else "give the loss the reference's targets, terms and constants"
    return named("objective-mismatch", gap, "is not the reference's loss", fix, step_at(runs))
