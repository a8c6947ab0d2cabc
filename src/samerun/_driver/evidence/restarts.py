"""Lines a resumed run up with the unbroken one."""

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
