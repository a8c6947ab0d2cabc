"""Lines a resumed run up with the unbroken one, and finds the tensors that it did not bring back."""

from collections.abc import Iterator
from dataclasses import dataclass

from samerun._core.record import schema
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream


@dataclass
class Continuation:
    """One rank's steps after the checkpoint, on both runs, and the unbroken run's steps before it."""

    unbroken: Stream
    resumed: Stream
    earlier: list[schema.Moment]
    pairs: list[tuple[schema.Moment, schema.Moment]]

    @property
    def firsts(self) -> list[tuple[schema.Moment, schema.Moment]]:
        """Each optimizer's first step. Later ones may differ merely because the samples do."""
        return list({theirs.optimizer: (theirs, own) for theirs, own in reversed(self.pairs)}.values())[::-1]


def checkpoints(run: Run, action: str) -> list[tuple[Stream, schema.Checkpoint]]:
    found = [(s, event) for s in run.all_streams for event in s.all(schema.Checkpoint) if event.action == action]
    return sorted(found, key=lambda pair: pair[1].step)


def new_loads(unbroken: Run, resumed: Run) -> list[tuple[Stream, schema.Checkpoint]]:
    """Those that a fresh start does not make, unlike the loading of data or of pretrained weights."""
    usual = {(stream.place(event.site, 4), event.name) for stream, event in checkpoints(unbroken, "load")}
    return [
        (s, event) for s, event in checkpoints(resumed, "load") if (s.place(event.site, 4), event.name) not in usual
    ]


def restored_step(unbroken: Run, resumed: Run) -> int | None:
    """The checkpoint whose weights came back. It need not be the last file saved, which may be the best model."""
    saved = {event.step for _, event in checkpoints(unbroken, "save")}
    weights = {moment.weights for stream in resumed.streams for moment in stream.all(schema.Moment)[:1]}
    moments = (moment for stream in unbroken.streams for moment in stream.all(schema.Moment))
    return max((moment.step for moment in moments if moment.step in saved and moment.weights in weights), default=None)


def continuations(unbroken: Run, resumed: Run, step: int) -> list[Continuation]:
    found = []
    for theirs, own in zip(unbroken.streams, resumed.streams, strict=False):
        moments = theirs.all(schema.Moment)
        later = [moment for moment in moments if moment.step >= step]
        pairs = [pair for pair in zip(later, own.all(schema.Moment), strict=False) if pair[0].weights is not None]
        found.append(Continuation(theirs, own, [moment for moment in moments if moment.step < step], pairs))
    return [continuation for continuation in found if continuation.pairs]


@dataclass
class Lost:
    rank: Continuation
    theirs: schema.Kept
    own: schema.Kept
    matters: bool

    @property
    def holder(self) -> str:
        """The model, scaler or variable that it is part of."""
        holder, _, path = self.theirs.name.partition("/")
        return f"{holder}/{path.partition('[')[0]}" if self.theirs.kind in ("copy", "loose") else holder


def lost_state(ranks: list[Continuation]) -> list[Lost]:
    """Where the weights did not come back, that is the cause of the rest."""
    ranks = [rank for rank in ranks if rank.pairs[0][0].weights == rank.pairs[0][1].weights]
    if not ranks or ranks[0].resumed.rank != 0:
        return []
    lead, *others = ranks
    return list(_on_lead(lead)) + [lost for rank in others for lost in _apart_from_lead(rank, lead)]


def _by_name(moments: list[schema.Moment]) -> dict[str, list[schema.Kept]]:
    found: dict[str, list[schema.Kept]] = {}
    for moment in moments:
        for kept in moment.kept:
            found.setdefault(kept.name, []).append(kept)
    return found


def _course(rank: Continuation) -> dict[str, list[schema.Kept]]:
    """Each tensor in the unbroken run, from the checkpoint on."""
    return _by_name([moment for moment in rank.unbroken.all(schema.Moment) if moment.step >= rank.pairs[0][0].step])


def _on_lead(rank: Continuation) -> Iterator[Lost]:
    course, resumed = _course(rank), _by_name([own for _, own in rank.pairs])
    at_once = {kept.name for kept in rank.pairs[0][1].kept}
    for theirs in rank.pairs[0][0].kept:
        if theirs.name not in resumed:
            continue
        own, last = resumed[theirs.name][0], course[theirs.name][-1]
        if theirs.kind == "scale":
            # Steps that overflow are skipped, and may bring a lost scale back to where it was before the first update.
            if theirs.digests[0] != own.digests[0]:
                yield Lost(rank, theirs, own, matters=True)
            continue
        if not set(theirs.digests).isdisjoint(own.digests):
            continue
        # One that appears only after the first update may still be filled from the checkpoint.
        seen = {digest for kept in course[theirs.name] for digest in kept.digests}
        if theirs.name not in at_once and not seen.isdisjoint(own.digests):
            continue
        builds_up = last.is_carried and len({kept.digests[-1] for kept in course[theirs.name]}) > 1
        if theirs.kind == "loose":
            # A batch is not carried on, and a log does not reach the loss.
            matters, may_matter = builds_up and last.reaches_loss, False
        elif theirs.name not in at_once or theirs.shape != own.shape:
            # It is made on demand, as a cache is.
            matters, may_matter = builds_up and (theirs.kind != "copy" or theirs.follows_weights), False
        else:
            # Other tensors of the weights' shapes may be statistics of the gradients, for a report.
            is_state = theirs.kind != "copy" or theirs.follows_weights
            matters, may_matter = last.reaches_loss or (builds_up and is_state), last.is_carried or last is theirs
        if matters or may_matter:
            yield Lost(rank, theirs, own, matters)


def _apart_from_lead(rank: Continuation, lead: Continuation) -> Iterator[Lost]:
    """Other ranks may have statistics of their own, or neglect a copy that only the lead uses."""
    course = _course(rank)
    (their_lead, own_lead), resumed = (_by_name([moment]) for moment in lead.pairs[0]), _by_name([rank.pairs[0][1]])
    for theirs in rank.pairs[0][0].kept:
        name = theirs.name
        if name in their_lead and name in own_lead and name in resumed and course[name][-1].reaches_loss:
            agreed = theirs.digests[-1] == their_lead[name][0].digests[-1]
            parted = resumed[name][0].digests[-1] != own_lead[name][0].digests[-1]
            changed = theirs.digests[-1] != resumed[name][0].digests[-1]
            if agreed and parted and changed and (theirs.kind != "loose" or course[name][-1].is_carried):
                yield Lost(rank, theirs, resumed[name][0], matters=True)
