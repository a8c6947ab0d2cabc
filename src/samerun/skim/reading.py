"""Hands out one batch again and again while skimming, after the first few of each training pass."""

import contextlib
import itertools
import weakref
from typing import Any

from torch.utils.data import IterableDataset

from samerun.inject.intercept import Call, Layer, intercept
from samerun.loop import batches, loaders
from samerun.loop.batches import Batch, Pass, feed
from samerun.loop.signals import Signal
from samerun.probe.samples import is_recorded
from samerun.skim.copies import rebuilt
from samerun.skim.session import Session

# Enough of a pass to tell its order from another's.
_OPENING_BATCHES = 4
_OPENING_SAMPLES = 16
_TORCH = "torch.utils.data.dataloader"


class Reading:
    """One pass. Its sampler is still run to its end: it knows the true length, and may start its next epoch there."""

    def __init__(self, session: Session) -> None:
        self.batch: Any = None
        self.batches = self.samples = self.repeated = 0
        # Kept here for whoever listens to `Readings.repeating`.
        self.run_up: Any = None
        self._session = session
        self._indices: Any = iter(())
        self._length = self._read = 0

    def start_repeating(self, iterator: Any) -> None:
        given_to_workers = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        self._indices = itertools.chain(range(given_to_workers), iterator._sampler_iter)
        with contextlib.suppress(TypeError):
            self._length, self._read = len(iterator), iterator._num_yielded

    def repeat(self) -> Any:
        next(self._indices)
        self.repeated += 1
        return rebuilt(self.batch, _itself)

    def batches_left(self) -> int:
        return self._length - self._read - self.repeated

    def skip(self, count: int) -> None:
        if self._consume(count) < count:
            self._session.give_up("the sampler ends before its length")

    def skip_the_rest(self) -> int:
        if (count := self._consume(self._length + 1)) > self._length:
            self._session.give_up("the sampler goes on beyond its length")
        return count

    def _consume(self, most: int) -> int:
        count = sum(1 for _ in itertools.islice(self._indices, most))
        self.repeated += count
        return count


class Readings:
    def __init__(self, session: Session) -> None:
        # Before each repeated batch. A listener may end the pass with StopIteration.
        self.repeating: Signal[[Reading, Pass]] = Signal()
        # Of the training pass that was read last.
        self.latest: Reading | None = None
        self._session = session
        self._by_pass: weakref.WeakKeyDictionary[Pass, Reading] = weakref.WeakKeyDictionary()
        self._loops = {(source.built_at, source.iterated_at) for source in feed().passes}
        intercept(f"{_TORCH}:_BaseDataLoaderIter.__next__", Layer.SKIM, self._next)
        loaders.pass_begun.connect(self._begun)
        batches.delivered.connect(self._delivered)

    def _of(self, source: Pass) -> Reading:
        return self._by_pass.get(source) or self._by_pass.setdefault(source, Reading(self._session))

    def _next(self, call: Call, iterator: Any, /) -> Any:
        if (source := loaders.source_of(iterator)) is None:
            return call(iterator)
        reading = self._of(source)
        if "trained" in source.uses:
            self.latest = reading
        self._session.keep_bounds()
        if not reading.repeated:
            if not _can_repeat(reading, source, iterator):
                batch = call(iterator)
                reading.batch, reading.batches = rebuilt(batch, _itself), reading.batches + 1
                return batch
            reading.start_repeating(iterator)
        feed().asking(source)
        self.repeating(reading, source)
        return reading.repeat()

    def _begun(self, source: Pass) -> None:
        loop = source.built_at, source.iterated_at
        if loop not in self._loops and not is_recorded(source):
            self._session.amend(unrecorded_loader=True)
        self._loops.add(loop)

    def _delivered(self, batch: Batch) -> None:
        assert batch.source is not None
        reading = self._of(batch.source)
        reading.samples += batch.size
        self._session.may_evaluate = "trained" not in batch.source.uses
        # The generators are no longer where the real run would have them.
        batch.notes.pop("draws", None)
        if reading.repeated and not batch.notes:
            # A framework's loader has passed on a repeated batch.
            batch.source.queue.pop()


def _itself(tensor: Any) -> Any:
    return tensor


def _can_repeat(reading: Reading, source: Pass, iterator: Any) -> bool:
    """Only a stream itself knows where it ends, so it is read for real."""
    if reading.batches < _OPENING_BATCHES or reading.samples < _OPENING_SAMPLES or "trained" not in source.uses:
        return False
    streams = source.dispatched or isinstance(source.loader.dataset, IterableDataset)
    return not streams and type(iterator).__module__ == _TORCH
