"""The sides train other models: another layer, size, activation or constant.

Why it matters: from the same weights and inputs they compute other outputs, if they can have the same weights at all.
Usual cause: another flag, or a default that a library has changed.
Not reported: wrappers; shards; parameters that only have other names.
"""

import math

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import NEEDS_REFERENCE, Outcomes, named, step_at

ORDER = 6
PART = "parameters"
TOPICS = ("model",)
NEEDS = (_needs.REPLAYED_PART,)
EXPLAINS = ("evaluation-mismatch",)

# The model's number and the tensor's name, since a generator and its critic may both have a `0.weight`.
Key = tuple[int, str]
Weights = dict[Key, schema.Weight]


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
    if theirs is None or own is None or _shapes(theirs) == _shapes(own):
        return
    shapes, widest = {key: weight.shape for key, weight in theirs.items()}, max(runs.candidate.world, reference.world)
    unequal = {key: weight for key, weight in own.items() if weight.shape != shapes.get(key)}
    if _may_be_split_by_hand(runs, unequal, shapes) and widest > 1:
        return
    key = next(iter(unequal or [key for key in theirs if key not in own]))
    weight, stream = (own[key], runs.candidate.first) if unequal else (theirs[key], reference.first)
    states = (_shaped(weight.shape) if unequal else "not there"), _shaped(shapes.get(key))
    yield name(runs, Gap("model", f"`{weight.name}` is", *states, at=stream.location(weight.site)))


def _shapes(weights: Weights) -> list[list[int]]:
    return sorted(weight.shape for weight in weights.values())


def _shaped(shape: list[int] | None) -> str:
    return "not there" if shape is None else f"of shape {tuple(shape)}"


def _weights(run: Run, trained: bool) -> Weights | None:
    """None where a rank does not hold whole tensors under their own names."""
    stream = run.first
    keys = {held.partition("/")[0] for optimizer in stream.optimizers.values() for held in optimizer.holds}
    models = (model for key, model in stream.models.items() if (key in keys) == trained)
    weights = {(n, w.name): w for n, model in enumerate(models) for w in model.weights if not w.buffer}
    shapes = [weight.shape for weight in weights.values()]
    # Sharding by flattening leaves vectors, and empty ones. An empty matrix is a layer of no width.
    is_emptied = [0] in shapes and not any(len(shape) > 1 and 0 in shape for shape in shapes)
    is_flat = is_emptied or any(weight.sharded and not weight.shard for weight in weights.values())
    return None if is_flat or not weights or stream.parallel("pipeline") else weights


def _may_be_split_by_hand(runs: Runs, unequal: Weights, shapes: dict[Key, list[int]]) -> bool:
    """Each rank then has a part of its own: a slice of a layer, or some of the layers."""
    ranks = [
        {key: stream.weights.get(key) for optimizer in stream.optimizers.values() for key in optimizer.holds}
        for run in (runs.candidate, runs.reference)
        if run and run.world > 1
        for stream in run.streams[:2]
    ]
    differ = len(ranks) > 1 and any(
        (other := ranks[1].get(key)) is None or w.digest != other.digest
        for key, w in ranks[0].items()
        if w and not w.sharded
    )
    return differ or (
        not runs.candidate.first.parallel("ddp", "fsdp") and runs.candidate.world > 1 and _are_slices(unequal, shapes)
    )


def _are_slices(unequal: Weights, shapes: dict[Key, list[int]]) -> bool:
    sizes = [(math.prod(weight.shape), math.prod(shapes.get(key, [0]))) for key, weight in unequal.items()]
    return bool(sizes) and all(0 < own < theirs for own, theirs in sizes)


def name(runs: Runs, gap: Gap) -> Finding:
    fix = f"use {gap.theirs}" if gap.confirmed else "build and call the model as the reference does"
    return named("model-mismatch", gap, "is not the reference's", fix, step_at(runs))
