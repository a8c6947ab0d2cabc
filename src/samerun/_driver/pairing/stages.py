"""Takes the stages of a pipeline for one model: the reference's, whose parameters they share out by name."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from samerun._core.replay import Report, StepReport, Traced
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream

# Facts that list tensors or layers, of which each stage knows its own.
_LISTING = ("frozen", "unheld", "ties", "modes ")
# More outputs than a step has.
_MANY = 1 << 20


class Stages(NamedTuple):
    # For each replica, its ranks from the first stage to the last.
    pipelines: list[list[int]]
    # For the key of a stage's model, that of the reference's.
    aliases: dict[str, str]


def _trained(stream: Stream) -> dict[str, set[str]]:
    """By model key, the names of its parameters."""
    keys = {name.partition("/")[0] for optimizer in stream.optimizers.values() for name in optimizer.holds}
    return {key: {w.name for w in model.weights if not w.buffer} for key, model in stream.models.items() if key in keys}


def stages_of(reference: Run, candidate: Run) -> Stages | str:
    """Or why they cannot be paired."""
    if reference.first.parallel("pipeline"):
        return "only the candidate may be split into pipeline stages"
    splits = [stream.parallel("pipeline") for stream in candidate.streams]
    pipelines = [list(ranks) for ranks in sorted({tuple(split.ranks) for split in splits if split})]
    if not pipelines:
        return Stages([], {})
    wholes, parts = _trained(reference.first), [_trained(s) for s in candidate.streams if s.rank in pipelines[0]]
    if len(wholes) != 1 or any(len(part) != 1 for part in parts):
        return "a pipeline is only replayed with one model, and one stage on each rank"
    ((key, names),) = wholes.items()
    held = collections.Counter(name for part in parts for own in part.values() for name in own)
    if held != collections.Counter(names):
        return "the pipeline's stages do not share out the reference's parameters under their own names"
    place = {name: number for number, part in enumerate(parts) for own in part.values() for name in own}
    if any(w.tied_to and place.get(w.name) != place.get(w.tied_to) for w in reference.first.models[key].weights):
        return "the pipeline's stages part weights that the reference ties"
    return Stages(pipelines, {own: key for part in parts for own in part})


def joined(reports: list[Report], pipelines: list[list[int]]) -> list[Report]:
    """One report for each replica, as if one rank had held all its stages."""
    by_rank = {report.rank: report for report in reports}
    whole = (ranks for ranks in pipelines if by_rank.keys() >= set(ranks))
    return [_joined([by_rank[rank] for rank in ranks]) for ranks in whole] if pipelines else reports


def _joined(stages: list[Report]) -> Report:
    first, last = stages[0], stages[-1]
    report = dataclasses.replace(first, steps=[], tables=[], groupings=[], traced=_traced(stages))
    report.turns, report.last_facts = min(one.turns for one in stages), _facts(one.last_facts for one in stages)
    report.model_calls, report.loss_at, report.loss_in = last.model_calls, last.loss_at, last.loss_in
    report.loss_scaled_at, report.loss_scaled_in = last.loss_scaled_at, last.loss_scaled_in
    report.has_flat_copy = any(one.has_flat_copy for one in stages)
    printed_at = {line.at for line in last.lines}
    report.lines = [line for one in stages for line in one.lines if one is last or line.at not in printed_at]
    for name in ("starts", "moved", "moving", "doubts", "late_shards", "neutralised", "calls", "sketch"):
        setattr(report, name, [item for one in stages for item in getattr(one, name)])
    for name in (
        "places",
        "kinds",
        "initialisers",
        "draws",
        "loaded",
        "arithmetic",
        "uncopied_at_start",
        "uncopied_later",
    ):
        setattr(report, name, {key: value for one in stages[::-1] for key, value in getattr(one, name).items()})
    tables = [{step.turn: step for step in one.steps} for one in stages]
    for turn in (turn for turn in tables[0] if all(turn in table for table in tables)):
        report.steps.append(_step(report, [(one, table[turn]) for one, table in zip(stages, tables, strict=True)]))
    return report


def _step(report: Report, parts: list[tuple[Report, StepReport]]) -> StepReport:
    steps = [step for _, step in parts]
    facts = _facts(one.tables[step.facts] for one, step in parts)
    grouping = [group for one, step in parts for group in one.groupings[step.grouping]]
    return dataclasses.replace(
        steps[0],
        optimizer=" and ".join(dict.fromkeys(step.optimizer for step in steps)),
        # The last stage must have had the first one's samples, for their targets.
        ids=[sample for step in steps for sample in step.ids],
        facts=_place_in(report.tables, facts),
        grouping=_place_in(report.groupings, grouping),
        settings=[group for step in steps for group in step.settings],
        remembered=sum(step.remembered for step in steps),
        loss=None,
        norm=math.hypot(*(step.norm or 0.0 for step in steps)),
        gradients=[gap for step in steps for gap in step.gradients],
        updates=[gap for step in steps for gap in step.updates],
    )


def _place_in(listed: list[Any], item: Any) -> int:
    if item not in listed:
        listed.append(item)
    return listed.index(item)


def _facts(tables: Iterable[dict[str, list[Any]]]) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for key, values in (pair for table in tables for pair in table.items()):
        known = found.get(key, [])
        if known and key.startswith(_LISTING):
            found[key] = [sorted(one + other) for one in known for other in values]
        else:
            found[key] = known + [value for value in values if value not in known]
    return found


def _traced(stages: list[Report]) -> list[Traced]:
    """A module that spans several stages has its output in the last of them. An `Identity` may only keep a place."""
    real = [[traced for traced in one.traced if traced.kind != "Identity"] for one in stages]
    ends = {traced.key: number for number, own in enumerate(real) for traced in own}
    kept = []
    for number, own in enumerate(real):
        later = len(stages) - 1 - number
        for traced in (traced for traced in own if ends[traced.key] == number and (traced.module or not later)):
            order = None if traced.backward_order is None else traced.backward_order + later * _MANY
            kept.append(dataclasses.replace(traced, outermost=traced.outermost and not later, backward_order=order))
    return kept
