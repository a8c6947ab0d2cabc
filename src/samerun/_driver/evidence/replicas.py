"""Where a run's replicas disagree."""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from samerun._core.record import schema
from samerun._driver.records.run import Run, Runs

# Norms of equal tensors can differ in their last digits between kinds of processor.
_NORM_SLACK = 1e-6
_INDEX = operator.attrgetter("index")


def steps_side_by_side(run: Run) -> Iterator[list[schema.Step]]:
    columns = [stream.steps for stream in run.replicas]
    indices = list(map(_INDEX, columns[0]))
    if any(list(map(_INDEX, steps)) != indices for steps in columns[1:]):
        common = sorted(set(indices).intersection(*(map(_INDEX, steps) for steps in columns[1:])))
        tables = (dict(zip(map(_INDEX, steps), steps, strict=True)) for steps in columns)
        columns = [list(map(table.__getitem__, common)) for table in tables]
    return map(list, zip(*columns, strict=True))


def first_disagreement(run: Run, measure: Callable[[schema.Step], object]) -> list[schema.Step] | None:
    for steps in steps_side_by_side(run):
        values = list(map(measure, steps))
        if values.count(values[0]) < len(values) and None not in values:
            return steps
    return None


def first_unequal_weights(runs: Runs) -> list[schema.Step] | None:
    """Digests of different sets of tensors only count once a tensor is known to differ."""
    named = next(disagreements(runs, lambda detail: detail.weights), None)
    for steps in steps_side_by_side(runs.candidate):
        if steps[0].weights is None or (not steps[0].index and _overwritten(runs.candidate)):
            continue
        digests = {step.weights for step in steps}
        is_comparable = len({step.weighed for step in steps}) == 1 or (named and steps[0].index >= named.step)
        if is_comparable and len(digests) > 1 and None not in digests:
            return steps
    return None


def own_shards(runs: Runs) -> set[str]:
    """Tensors of which each rank holds a part: those marked so, and those whose shape is not the reference's."""
    theirs = runs.reference.first.weights if runs.reference else {}
    own = runs.candidate.first.weights
    return {name for name, w in own.items() if w.sharded or (name in theirs and theirs[name].shape != w.shape)}


@dataclass
class Disagreement:
    step: int
    names: list[str]
    out_of: int
    largest: float


def disagreements(runs: Runs, part: Callable[[schema.Detail], dict[str, float | None]]) -> Iterator[Disagreement]:
    """At each step that was recorded tensor by tensor, the tensors whose norms differ between replicas."""
    return _disagreements(runs.candidate, part, own_shards(runs) | _overwritten(runs.candidate))


def _disagreements(
    run: Run, part: Callable[[schema.Detail], dict[str, float | None]], left_out: set[str]
) -> Iterator[Disagreement]:
    tables = [{detail.step: part(detail) for detail in stream.all(schema.Detail)} for stream in run.replicas]
    for step in sorted(set(tables[0]).intersection(*tables)):
        gaps = {}
        for name in tables[0][step].keys() - left_out:
            norms = [norm for table in tables if (norm := table[step].get(name)) is not None]
            if norms and max(norms) - min(norms) > _NORM_SLACK * max(norms):
                gaps[name] = 1 - min(norms) / max(norms)
        if gaps:
            names = [name for name in tables[0][step] if name in gaps]
            yield Disagreement(step, names, len(tables[0][step]), max(gaps.values()))


def lone_disagreement(runs: Runs) -> list[schema.Step] | None:
    """A step, not recorded tensor by tensor, at which the gradients differ, and only after which the weights do."""
    if own_shards(runs) or next(disagreements(runs, lambda detail: detail.weights), None) is None:
        return None
    steps = first_disagreement(runs.candidate, lambda step: step.gradients)
    parted = first_unequal_weights(runs)
    if steps is None or parted is None or parted[0].index <= steps[0].index:
        return None
    norms = [step.gradient_norm or 0.0 for step in steps]
    return steps if max(norms) - min(norms) > 100 * _NORM_SLACK * max(norms) else None


def shard_disagreement(run: Run) -> tuple[int, float] | None:
    """The first step at which replicas that hold the same shards have other gradients for them, and by what share."""
    holders: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for place, stream in enumerate(run.replicas):
        shards = tuple(tuple(weight.shard) for weight in stream.weights.values() if weight.sharded)
        if shards and all(shards):
            holders.setdefault(shards, []).append(place)
    twins = [places for places in holders.values() if len(places) > 1]
    for steps in steps_side_by_side(run) if twins else ():
        for places in twins:
            norms = [norm for place in places if (norm := steps[place].shard_gradient_norm) is not None]
            if norms and max(norms) - min(norms) > 100 * _NORM_SLACK * max(norms):
                return steps[0].index, 1 - min(norms) / max(norms)
    return None


def unequal_at_start(runs: Runs) -> list[str]:
    """A shard is set against those of the other ranks that hold the same part."""
    replicas, overwritten = runs.candidate.replicas, _overwritten(runs.candidate)
    harmless = own_shards(runs) | overwritten
    unequal = []
    for name, weight in replicas[0].weights.items():
        digests: dict[tuple[int, ...], set[int]] = {}
        for stream in replicas if name not in harmless or (weight.shard and name not in overwritten) else ():
            if (other := stream.weights.get(name)) and other.shape == weight.shape:
                digests.setdefault(tuple(other.shard), set()).add(other.digest)
        unequal += [name] * any(len(found) > 1 for found in digests.values())
    return unequal


@functools.lru_cache(maxsize=2)
def _overwritten(run: Run) -> set[str]:
    """Weights in no optimizer that no rank calls before the first step, and that all agree on after it."""
    replicas = run.replicas
    later = next((detail for detail in replicas[0].all(schema.Detail) if detail.step == 1), None)
    if later is None:
        return set()
    used = {name for stream in replicas for event in stream.all(schema.Called) for name in event.names}
    used.update(name for stream in replicas for optimizer in stream.optimizers.values() for name in optimizer.holds)
    if not (idle := later.weights.keys() - used):
        return set()
    parted = {found.step: found.names for found in _disagreements(run, lambda detail: detail.weights, used)}
    return idle.intersection(parted.pop(0, ())).difference(*parted.values())
