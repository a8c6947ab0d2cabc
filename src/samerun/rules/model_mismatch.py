"""The sides train other models: another layer, size, activation or constant.

Why it matters: from the same weights and inputs they compute other outputs, if they can have the same weights at all.
Usual cause: another flag, or a default that a library has changed.
Not reported: wrappers; shards; parameters that only have other names.
"""

import math

from samerun.findings import Finding
from samerun.record import schema
from samerun.record.replayed import Gap
from samerun.record.run import Run, Runs
from samerun.rules import _needs
from samerun.rules._kit import NEEDS_REFERENCE, Outcomes, named, step_at

ORDER = 6
PART = "parameters"
TOPICS = ("model",)
NEEDS = (_needs.REPLAYED_PART,)
EXPLAINS = ("evaluation-mismatch",)


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
        return
    yield from _compared(runs, runs.reference, trained=True)
    # Teachers, unless one side calls a model that the other has no use for.
    if len(runs.reference.first.models) == len(runs.candidate.first.models):
        yield from _compared(runs, runs.reference, trained=False)


def _compared(runs: Runs, reference: Run, trained: bool) -> Outcomes:
    theirs, own = _weights(reference, trained), _weights(runs.candidate, trained)
    if theirs is None or own is None or sorted(w.shape for w in theirs) == sorted(w.shape for w in own):
        return
    shapes, widest = {weight.name: weight.shape for weight in theirs}, max(runs.candidate.world, reference.world)
    unequal = [weight for weight in own if weight.shape != shapes.get(weight.name)]
    if _may_be_split_by_hand(runs, unequal, shapes) and widest > 1:
        return
    lacking = [weight for weight in theirs if weight.name not in {other.name for other in own}]
    weight, stream = (unequal[0], runs.candidate.first) if unequal else (lacking[0], reference.first)
    states = (_shaped(weight.shape) if unequal else "not there"), _shaped(shapes.get(weight.name))
    yield name(runs, Gap("model", f"`{weight.name}` is", *states, at=stream.location(weight.site)))


def _shaped(shape: list[int] | None) -> str:
    return "not there" if shape is None else f"of shape {tuple(shape)}"


def _weights(run: Run, trained: bool) -> list[schema.Weight] | None:
    """None where a rank does not hold whole tensors under their own names."""
    stream = run.first
    keys = {held.partition("/")[0] for optimizer in stream.optimizers.values() for held in optimizer.holds}
    models = (model for key, model in stream.models.items() if (key in keys) == trained)
    weights = [weight for model in models for weight in model.weights if not weight.buffer]
    is_flat = any((weight.sharded and not weight.shard) or not math.prod(weight.shape) for weight in weights)
    return None if is_flat or not weights or stream.parallel("pipeline") else weights


def _may_be_split_by_hand(runs: Runs, unequal: list[schema.Weight], shapes: dict[str, list[int]]) -> bool:
    """Each rank then has a part of its own: a slice of a layer, or some of the layers."""
    ranks = [
        stream.weights
        for run in (runs.candidate, runs.reference)
        if run and run.world > 1
        for stream in run.streams[:2]
    ]
    differ = len(ranks) > 1 and any(
        key not in ranks[1] or w.digest != ranks[1][key].digest
        for key, w in ranks[0].items()
        if not (w.buffer or w.sharded)
    )
    return differ or (
        not runs.candidate.first.parallel("ddp", "fsdp") and runs.candidate.world > 1 and _are_slices(unequal, shapes)
    )


def _are_slices(unequal: list[schema.Weight], shapes: dict[str, list[int]]) -> bool:
    return all(weight.name in shapes and math.prod(weight.shape) < math.prod(shapes[weight.name]) for weight in unequal)


def name(runs: Runs, gap: Gap) -> Finding:
    fix = f"use {gap.theirs}" if gap.confirmed else "build and call the model as the reference does"
    return named("model-mismatch", gap, "is not the reference's", fix, step_at(runs))
