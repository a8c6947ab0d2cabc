"""A draw has another distribution or strength, or one side lacks it.

Why it matters: dropout and other noise decide how much a model is regularised, and a wrong rate raises no error.
Usual cause: another flag or default; a rate that is worked out from the number of processes.
Not reported: other numbers from the same distribution. Noise in a data set is `input-mismatch`.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import named, step_at

ORDER = 42
PART = "noise"
TOPICS = ("dropout", "draw")
NEEDS = (_needs.REPLAYED_PART,)


def name(runs: Runs, gap: Gap) -> Finding:
    if gap.topic == "dropout":
        fix = "remove this dropout" if gap.theirs == "off" else f"use the reference's rate, {gap.theirs}"
        return named("noise-mismatch", gap, "drops another share", fix, step_at(runs))
    return named("noise-mismatch", gap, "makes other noise", "draw and scale it as the reference does", step_at(runs))
