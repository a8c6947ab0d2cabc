"""Hands out one batch again and again while skimming, after the first few of each training pass."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import IterableDataset

from samerun.inject.intercept import Call, Layer, intercept
from samerun.loop import batches, loaders
from samerun.loop.batches import Batch, Pass, feed
from samerun.probe.samples import is_recorded
from samerun.skim.copies import rebuilt
from samerun.skim.leaps import Leaps, RunUp
from samerun.skim.session import Session

# Enough of a pass to tell its order from another's.
_OPENING_BATCHES = 4
_OPENING_SAMPLES = 16
_TORCH = "torch.utils.data.dataloader"


@dataclass
class _Reading:
    batch: Any = None
    batches: int = 0
    samples: int = 0
    repeated: int = 0
    # Batches that the sampler has already given to workers.
    owed: int = 0
    run_up: RunUp = field(default_factory=RunUp)


class _Readings:
    def __init__(self, session: Session, leaps: Leaps) -> None:
        self.session, self.leaps = session, leaps
        self.by_pass: weakref.WeakKeyDictionary[Pass, _Reading] = weakref.WeakKeyDictionary()
        self.loops = {(source.built_at, source.iterated_at) for source in feed().passes}

    def next(self, call: Call, iterator: Any, /) -> Any:
        if (source := loaders.source_of(iterator)) is None:
            return call(iterator)
        reading = self.by_pass.get(source) or self.by_pass.setdefault(source, _Reading())
        self.session.keep_bounds()
        if not reading.repeated:
            if not _can_repeat(reading, source, iterator):
                batch = call(iterator)
                reading.batch, reading.batches = rebuilt(batch, _itself), reading.batches + 1
                return batch
            reading.owed = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        feed().asking(source)
        if self.leaps.is_ready(reading.run_up, source):
            self._leap(reading, source, iterator)
            raise StopIteration
        # The sampler is still run to its end: it knows the pass's true length, and may move on to its next epoch there.
        if reading.owed:
            reading.owed -= 1
        else:
            next(iterator._sampler_iter)
        reading.repeated += 1
        return rebuilt(reading.batch, _itself)

    def _leap(self, reading: _Reading, source: Pass, iterator: Any) -> None:
        most = len(source.loader)
        left = sum(1 for _ in itertools.islice(iterator._sampler_iter, most + 1))
        if left > most:
            self.session.give_up("the sampler goes on beyond its length")
        self.leaps.leap(reading.run_up, left + reading.owed)
        reading.owed = 0

    def begun(self, source: Pass) -> None:
        loop = source.built_at, source.iterated_at
        if loop not in self.loops and not is_recorded(source):
            self.session.amend(unrecorded_loader=True)
        self.loops.add(loop)

    def delivered(self, batch: Batch) -> None:
        assert batch.source is not None
        reading = self.by_pass.setdefault(batch.source, _Reading())
        reading.samples += batch.size
        self.session.may_evaluate = "trained" not in batch.source.uses
        # The generators are no longer where the real run would have them.
        batch.notes.pop("draws", None)
        if reading.repeated and not batch.notes:
            # A framework's loader has passed on a repeated batch.
            batch.source.queue.pop()


def _itself(tensor: Any) -> Any:
    return tensor


def _can_repeat(reading: _Reading, source: Pass, iterator: Any) -> bool:
    """Only a stream itself knows where it ends, so it is read for real."""
    if reading.batches < _OPENING_BATCHES or reading.samples < _OPENING_SAMPLES or "trained" not in source.uses:
        return False
    streams = source.dispatched or isinstance(source.loader.dataset, IterableDataset)
    return not streams and type(iterator).__module__ == _TORCH


def take_over(session: Session, leaps: Leaps) -> None:
    readings = _Readings(session, leaps)
    intercept(f"{_TORCH}:_BaseDataLoaderIter.__next__", Layer.SKIM, readings.next)
    loaders.pass_begun.connect(readings.begun)
    batches.delivered.connect(readings.delivered)
