"""Hands out one batch again and again while skimming, after the first few of each training pass."""

import contextlib
import itertools
import weakref
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches, loaders
from samerun._agent.loop.batches import Batch, Pass, feed
from samerun._agent.loop.signals import Signal, position
from samerun._agent.recorder.samples import is_recorded
from samerun._agent.skim import workers
from samerun._agent.skim.session import Session, is_near
from samerun._agent.skim.wake_up import RealSteps
from samerun._tensors.access import rebuilt

# Enough of a pass to tell its order from another's.
_OPENING_BATCHES = 4
_OPENING_SAMPLES = 16
_TORCH = "torch.utils.data.dataloader"


class Reading:
    """One pass. Its sampler is still run to its end: it knows the true length, and may start its next epoch there."""

    def __init__(self, session: Session) -> None:
        self.batch: Any = None
        self.batches = self.samples = self.repeated = self.batch_size = 0
        self.is_repeating = self.rests_workers = self.was_leapt_within = False
        # The step at which the last batch was fetched, unless it was a repeated one.
        self.fetched_at: int | None = None
        # Kept here for whoever listens to `Readings.repeating`.
        self.run_up: Any = None
        self._session = session
        self._indices: Any = iter(())
        self._length = self._read = 0

    def start_repeating(self, iterator: Any) -> None:
        self.is_repeating, self.fetched_at, self.run_up = True, None, None
        given_to_workers = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        self._indices = itertools.chain(range(given_to_workers), iterator._sampler_iter)
        with contextlib.suppress(TypeError):
            self._length, self._read = len(iterator), iterator._num_yielded

    def advance(self) -> None:
        next(self._indices)
        self.repeated += 1

    def batches_left(self) -> int:
        return self._length - self._read - self.repeated

    def skip(self, count: int) -> None:
        self.was_leapt_within = True
        if self._consume(count) < count:
            self._session.give_up("the sampler ends before its length")

    def skip_at_most(self, most: float) -> int:
        if (count := self._consume(int(min(most, self._length + 1)))) > self._length:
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
        loaders.pass_ended.connect(self._ended)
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
        if (real_steps := self._session.real_steps) is not None:
            return self._next_between_ranges(call, iterator, reading, source, real_steps)
        if not reading.is_repeating:
            if not _can_repeat(reading, source, iterator):
                return _fetch(call, iterator, reading)
            reading.start_repeating(iterator)
        self._advance(reading, source)
        return rebuilt(reading.batch, _itself)

    def _advance(self, reading: Reading, source: Pass) -> None:
        feed().asking(source)
        self.repeating(reading, source)
        reading.advance()

    def _next_between_ranges(self, call: Call, iterator: Any, reading: Reading, source: Pass, real: RealSteps) -> Any:
        if "trained" in source.uses and reading.fetched_at is not None:
            real.note_steps_between_batches(position().steps - reading.fetched_at)
        if is_near() or not _can_repeat(reading, source, iterator):
            if reading.rests_workers:
                workers.resume(iterator)
            reading.is_repeating = reading.rests_workers = False
            return _fetch(call, iterator, reading)
        if not reading.is_repeating:
            reading.rests_workers = True
            if workers.are_busy(iterator):
                with workers.given_no_more(iterator):
                    return _fetch(call, iterator, reading)
            reading.start_repeating(iterator)
        self._advance(reading, source)
        # New tensor objects, since that is how batches in a queue are told apart.
        data = rebuilt(reading.batch, Tensor.detach if real.batches_held else _itself)
        if (fetches := getattr(loaders._sources[iterator], "fetches", None)) is not None:
            # A framework's loader pairs what it passes on with the fetches, in order.
            fetches.append(None)
        elif real.batches_held:
            feed().deliver(Batch(reading.batch_size, source), data)
        return data

    def _begun(self, source: Pass) -> None:
        loop = source.built_at, source.iterated_at
        if loop not in self._loops and not is_recorded(source):
            self._session.amend(unrecorded_loader=True)
        self._loops.add(loop)

    def _ended(self, source: Pass) -> None:
        # After a leap, Trainer asks for more batches than its last step has. That must not look like leaving them.
        if self._of(source).was_leapt_within:
            source.iterator = None

    def _delivered(self, batch: Batch) -> None:
        assert batch.source is not None
        reading = self._of(batch.source)
        reading.samples, reading.batch_size = reading.samples + batch.size, batch.size
        self._session.may_evaluate = "trained" not in batch.source.uses
        if not is_near():
            # The generators are no longer where the real run would have them.
            batch.notes.pop("draws", None)
        # Where the script holds batches for later steps, a real one would be taken for the repeated one before it.
        keeps_its_place = self._session.real_steps is not None and self._session.real_steps.batches_held
        if reading.repeated and not batch.notes and not keeps_its_place:
            # A framework's loader has passed on a repeated batch.
            batch.source.queue.pop()


def _fetch(call: Call, iterator: Any, reading: Reading) -> Any:
    batch = call(iterator)
    reading.batch, reading.batches, reading.fetched_at = rebuilt(batch, _itself), reading.batches + 1, position().steps
    return batch


def _itself(tensor: Any) -> Any:
    return tensor


def _can_repeat(reading: Reading, source: Pass, iterator: Any) -> bool:
    """Only a stream itself knows where it ends, so it is read for real."""
    if reading.batches < _OPENING_BATCHES or reading.samples < _OPENING_SAMPLES or "trained" not in source.uses:
        return False
    streams = source.dispatched or isinstance(source.loader.dataset, IterableDataset)
    return not streams and type(iterator).__module__ == _TORCH
