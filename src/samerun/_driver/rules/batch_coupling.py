"""A sample's output or loss depends on which samples share its rank.

Why it matters: the reference takes those statistics over the whole batch, and the candidate over 1/N of it.
Usual cause: batch norm; in-batch negatives; a Dice or other loss over the whole batch.
Not reported: `SyncBatchNorm`; features that are gathered with their gradients. It is a warning, since it may be a
deliberate trade.
"""

from samerun._core.findings import Finding
from samerun._driver.evidence.gradients import layers, loss_location, measured
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import GATHER_WITH_GRADIENTS, NEEDS_REPLAY, Outcomes, Override, advice, related

ORDER = 63
PART = "step"
NEEDS = (
    _needs.STEPS_AGREE,
    _needs.A_SPLIT_BATCH,
)
IN_EVERY_ROUND = True
EXPLAINS = ("step-mismatch",)


def override(runs: Runs, finding: Finding) -> Override:
    return Override("if the trade is meant, accept it with `# samerun: accept[batch-coupling]`")


def check(runs: Runs) -> Outcomes:
    replay = runs.replay
    if replay is None or replay.status == "unproven":
        yield NEEDS_REPLAY
        return
    step, parting = replay.unexplained, replay.parting
    if step is None or parting is None or not replay.moved_by_redealing:
        return
    in_loss = not parting.module and parting.direction == "backward"
    if not in_loss and parting.direction == "backward":
        return
    location = loss_location(runs) if in_loss else parting.built_at or parting.called_at
    subject = "the loss of a sample" if in_loss else f"the output of `{parting.module or 'the model'}` ({parting.kind})"
    fix = "take its statistics over all ranks, or make it depend on one sample only"
    if parting.direction == "inputs":
        subject = "the model's input for a sample"
    elif in_loss:
        fix = f"compute it for each sample, or gather the outputs before the loss: {GATHER_WITH_GRADIENTS}"
    elif "BatchNorm" in parting.kind:
        convert = "`nn.SyncBatchNorm.convert_sync_batchnorm(model)`"
        fix = f"use {advice(runs.candidate, convert, lightning='`Trainer(sync_batchnorm=True)`')}, or `GroupNorm`"
    yield Finding(
        "batch-coupling",
        f"{subject} depends on which samples share its rank",
        severity="warning",
        location=location,
        label="sees only this rank's samples",
        evidence={
            "candidate": measured(step),
            "experiment": "dealing the same samples to other ranks moves the gradient by "
            f"{replay.moved_by_redealing:.2g}",
            "layers": layers(step.gradients),
        },
        related=related((None if in_loss else parting.called_at, "called here"), besides=location),
        fix=fix + "; if the trade is meant, accept it with `# samerun: accept[batch-coupling]`",
    )
