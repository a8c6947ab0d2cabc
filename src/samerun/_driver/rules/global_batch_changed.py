"""An optimizer step covers another number of samples than on the reference.

Why it matters: at the same learning rate, a batch N times larger takes N times fewer steps of the same size.
Usual cause: the batch size is per process, and was left as it was.
Not reported: a per-rank batch or accumulation that is rescaled to keep it. It is only a note where the learning rate
follows the linear or the square-root scaling rule.
"""

import math

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.evidence.epochs import training_loaders
from samerun._driver.evidence.schedules import Pair, pairs
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import NEEDS_REFERENCE, Outcomes, Unchecked, advice, named, side

ORDER = 30
PART = "step"
TOPICS = ("batch",)


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
    for pair in pairs(runs):
        if pair.batch_ratio is None:
            yield Unchecked("the samples in a step could not be counted")
        elif not math.isclose(pair.batch_ratio, 1):
            yield _finding(pair, pair.batch_ratio)
            return


def name(runs: Runs, gap: Gap) -> Finding:
    fix = "divide the batch size by the number of processes wherever it is set, also where it changes during the run"
    return named("global-batch-changed", gap, "gives batches of another size from here on", fix)


def _finding(pair: Pair, ratio: float) -> Finding:
    theirs, own = pair.reference, pair.candidate
    moved = own.peak / theirs.peak if theirs.peak else 1.0
    rules = {"linear": ratio, "square-root": math.sqrt(ratio)}
    rule = next((name for name, factor in rules.items() if abs(moved / factor - 1) < 0.03 < abs(moved - 1)), None)
    size = round(theirs.global_batch * ratio)
    per_rank, remainder = divmod(theirs.global_batch, own.run.width)
    micro_batches = own.steps[0].micro_batches
    each = f"{per_rank}" if not remainder else f"about {theirs.global_batch / own.run.width:.1f}"
    each += f" in all its {micro_batches} micro-batches" if micro_batches > 1 else ""
    keep = advice(
        own.run,
        f"give each process {each} (the batch size divided by the number of processes)",
        accelerate=f"give each process {each}: divide the batch size by `accelerator.num_processes`",
        trainer=f"make `per_device_train_batch_size` times `gradient_accumulation_steps` {each.partition(' in ')[0]}",
        lightning=f"give each process {each}: divide the batch size by `trainer.world_size`",
    )
    scale = (
        f"; or keep the batch and scale the learning rate to {theirs.peak * ratio:.3g} (linear, for SGD) "
        f"or {theirs.peak * math.sqrt(ratio):.3g} (square root, for Adam)"
    )
    follows = f", and the learning rate follows the {rule} rule" if rule else ""
    same_rate = ", at the same learning rate" if abs(moved - 1) <= 0.03 else ""
    loaders, stream = training_loaders(own.run), own.run.first
    settings = stream.all(schema.Configured) if "trainer" in own.run.frameworks else ()
    configured = stream.location(*(event.site for event in settings))
    return Finding(
        "global-batch-changed",
        f"a step covers {size:,} samples, against {theirs.global_batch:,} on the reference{follows or same_rate}",
        severity="note" if rule else "error",
        location=configured or (loaders[0][0].first.built_at if loaders else own.location),
        label="sets the batch of one process",
        evidence={
            side(
                "reference", theirs.run
            ): f"{theirs.global_batch:,} samples a step, peak learning rate {theirs.peak:.3g}",
            side("candidate", own.run): f"{size:,} samples a step, peak learning rate {own.peak:.3g}",
            "batch_ratio": ratio,
            "rate_ratio": moved,
            "curves": [pair.picture(), *pair.gradient_pictures()],
        },
        fix=f"none, if that is meant: `samerun trials` tells whether the result holds. Otherwise {keep}"
        if rule
        else keep + scale,
    )
