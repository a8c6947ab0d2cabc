"""From the same weights, a reported value differs, and no shard or padding explains it.

Why it matters: that number picks checkpoints and stops runs, and is what the two setups are compared by.
Usual cause: another validation set, transform or threshold; a mean over batches of unequal size; another interval.
Values are read from what the script prints, logs, writes to a text file, or gives to a tracker or a plateau scheduler.
Not reported: times; a training loss that is logged for one rank's batch; a difference of one in the last digit.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import named, step_at

ORDER = 58
PART = "evaluation"
TOPICS = ("reported",)
NEEDS = (_needs.REPLAYED_PART,)


def name(runs: Runs, gap: Gap) -> Finding:
    if "not reported" in (gap.own, gap.theirs):
        fix = "evaluate after the same optimizer steps as the reference"
        return named("evaluation-mismatch", gap, "reports at other steps", fix, step_at(runs), severity="warning")
    fix = "evaluate the same samples in the same way, and divide sums over all of them by their count"
    return named("evaluation-mismatch", gap, "gives another number", fix, step_at(runs), also="reported here")
