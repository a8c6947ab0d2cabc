"""A pin's replay has few steps, on made-up weights that learn little. The records show some of what it misses."""

import collections
import math
from collections.abc import Hashable, Sequence

from samerun._core.findings import Part
from samerun._core.record import schema
from samerun._driver.evidence.epochs import contents, training_loaders
from samerun._driver.pairing.paired_steps import turn_of
from samerun._driver.pairing.plan import Plan
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream
from samerun._driver.text import count

_CLEAR_GAP = 1e-3
# Where another machine rounds every sample otherwise, this share of their coarse digests may change too.
_TIPPED = 0.01
_WHY = "to find why, check against the old code itself"


def doubts(plan: Plan) -> dict[Part, str]:
    found: dict[Part, str] = {}
    runs = plan.reference, plan.candidate
    theirs, own = (turn_of(run.first.status.steps, side) for run, side in zip(runs, plan.reach.unpaired, strict=True))
    if theirs != own and all(run.finished for run in runs) and not plan.reach.cut_short:
        found["length"] = (
            f"in real training it takes {own:,} steps and the pinned run {theirs:,}, which a metric may have decided"
        )
    if others := _other_samples(plan):
        found["data"] = f"outside the replayed steps, it has {count(others, 'sample')} with other values; {_WHY}"
    if (step := _parting(plan.reference.first, plan.candidate.first)) is not None:
        found["schedule"] = (
            f"in real training the runs begin equal to the last bit, and part by step {step + 1:,}; {_WHY}"
        )
    return found


def _parting(theirs: Stream, own: Stream) -> int | None:
    """The first measured step that is another, after equal ones and on the same samples and draws, if that grows."""
    measured = {step.index: step for step in theirs.steps if step.gradients is not None}
    pairs = [(measured[s.index], s) for s in own.steps if s.gradients is not None and s.index in measured]
    unequal = [(one, other) for one, other in pairs if one.gradients != other.gradients]
    if not unequal or unequal[0] == pairs[0]:
        return None
    if all(math.isclose(a.gradient_norm or 0, b.gradient_norm or 0, rel_tol=_CLEAR_GAP) for a, b in unequal):
        return None
    first = unequal[0][0].index
    return first if _inputs(theirs, first) == _inputs(own, first) else None


def _inputs(stream: Stream, last: int) -> tuple[list[list[str]], list[int]]:
    draws = (draw for draw in stream.all(schema.Draws) if draw.step <= last and draw.with_gradients)
    return [batch.fields for batch in stream.training if batch.step <= last], [draw.state for draw in draws]


def _other_samples(plan: Plan) -> int:
    """Of those that both really trained on, where the replay has shown that a place holds the same one."""
    theirs, own = (_by_place(run, plan.same_layout) for run in (plan.reference, plan.candidate))
    columns: dict[Hashable, list[tuple[bool, bool]]] = collections.defaultdict(list)
    for place in theirs.keys() & own.keys():
        for part, (one, other) in enumerate(zip(theirs[place], own[place], strict=False)):
            columns[place[0], part].append((one[0] != other[0], one[1] != other[1]))
    found = 0
    for column in columns.values():
        exact, coarse = map(sum, zip(*column, strict=True))
        # Where nearly all are others, so is the order, or they are augmented. The replay has judged that.
        if coarse < 0.9 * len(column):
            found = max(found, exact if exact < 0.1 * len(column) else coarse * (coarse > _TIPPED * len(column)))
    return found


def _by_place(run: Run, same_layout: bool) -> dict[tuple[Hashable, ...], list[tuple[int, int]]]:
    """Each part's exact and coarse digest: by the sample's index or, in a stream, by where it comes."""
    found: dict[tuple[Hashable, ...], list[tuple[int, int]]] = {}
    for loader, epochs in enumerate(training_loaders(run)):
        for rank, share in enumerate(epochs[0].shares):
            source = share.source
            if source is None or share.augmented or (source.iterable and not same_layout):
                continue
            for number, batch in enumerate(share.batches):
                in_a_stream = [(rank, number, row) for row in range(batch.size) if source.iterable]
                places: Sequence[Hashable] = batch.indices or in_a_stream
                for place, exact, coarse in zip(places, contents(batch), contents(batch, coarse=True), strict=False):
                    found[loader, source.length, place] = list(zip(exact, coarse, strict=False))
    return found
