"""A tensor that no optimizer holds starts or moves differently.

Why it matters: a buffer, moving average, teacher or loss scale shapes the training, or is the model that is shipped.
Usual cause: another decay; an average that moves after every micro-batch, so that its pace depends on the accumulation;
a statistic that each rank takes from its own batch.
Not reported: a copy that ranks other than the first leave alone and never use; batch norm's statistics where the
micro-batches differ, which is `batch-coupling`'s ground; tensors that only feed a log.
"""

from samerun._core.findings import Finding
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import named, step_at, weight_at

ORDER = 38
PART = "state"
TOPICS = ("state",)
NEEDS = (_needs.REPLAYED_PART,)


def name(runs: Runs, gap: Gap) -> Finding:
    fix = "move it as the reference does: once for each optimizer step, at the same rate, from all ranks' values"
    if gap.step is None:
        fix = "give it the values that it has on the reference"
    label = "starts otherwise" if gap.step is None else "moves it otherwise"
    return named("state-mismatch", gap, label, fix, weight_at(runs, gap) or step_at(runs), also="kept here")
