"""The loss is a mean of each rank's, or each micro-batch's, mean over unequal counts.

Why it matters: a token on a rank with few tokens then weighs more than one on a rank with many.
Usual cause: `reduction="mean"` with `ignore_index` or class weights; a division by the rank's own number of boxes.
Not reported: equal counts; a sum that is divided by the count over all ranks and micro-batches.
"""

import re

from samerun._core.findings import Finding
from samerun._driver.evidence.gradients import layers, loss_location, measured
from samerun._driver.evidence.setups import setup_of
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import NEEDS_REPLAY, Outcomes, Override, advice

ORDER = 62
PART = "step"
NEEDS = (
    _needs.STEPS_AGREE,
    _needs.A_SPLIT_BATCH,
)
IN_EVERY_ROUND = True
EXPLAINS = ("batch-coupling", "step-mismatch")
_FIRST_WITH_A_LOSS_FUNCTION = (4, 46)
_IN_A_LIBRARY = (
    'the loss is made inside {}, so give Trainer a `compute_loss_func` that uses `reduction="sum"` and returns '
    "`loss_sum / (num_items_in_batch or count)`"
)
_IN_COMPUTE_LOSS = (
    'set `trainer.model_accepts_loss_kwargs = True`, use `reduction="sum"`, and return '
    "`loss_sum * self.args.world_size / num_items_in_batch if num_items_in_batch else loss_sum / count`"
)


def override(runs: Runs, finding: Finding) -> Override:
    setup = setup_of(runs.candidate)
    release = tuple(map(int, re.findall(r"\d+", setup.packages.get("transformers", "") if setup else "")[:2]))
    takes_a_loss = "trainer" in runs.candidate.frameworks and release >= _FIRST_WITH_A_LOSS_FUNCTION
    return Override(finding.fix if takes_a_loss else "")


def check(runs: Runs) -> Outcomes:
    replay = runs.replay
    if replay is None or replay.status == "unproven":
        yield NEEDS_REPLAY
        return
    step = replay.unexplained
    factors = [factor for rank in replay.loss_factors or [] for factor in rank]
    if step is None or not factors or max(factors) < 1.0005 * min(factors):
        return
    # Ranks may undo their factors again when they reduce by hand, and then the deal makes no difference.
    if replay.moved_by_redealing == 0:
        return
    yield Finding(
        "loss-weighting",
        "samples weigh more or less in the loss by which rank or micro-batch they fall in",
        location=loss_location(runs),
        label="averages over a count that differs from batch to batch",
        evidence={
            "candidate": measured(step),
            "weights": f"one micro-batch's samples weigh {max(factors) / min(factors):.3g} times as much as another's, "
            "relative to the reference",
            **({"reference": "has the same fault, across its micro-batches"} if replay.on_both_sides else {}),
            "layers": layers(step.gradients),
        },
        fix=advice(
            runs.candidate,
            "sum the loss, `all_reduce` the count over the whole step, and use `loss_sum * world_size / count`",
            trainer=_IN_A_LIBRARY.format(replay.loss_in) if replay.loss_in else _IN_COMPUTE_LOSS,
            accelerate='use `reduction="sum"`, and `loss_sum * accelerator.num_processes / accelerator.reduce(count)` '
            "with the count over the whole step",
        ),
    )
