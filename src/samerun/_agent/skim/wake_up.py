"""The steps that stay real in a skimmed run, and how long before them the loop must be woken and its batches read."""

import collections
import math
from collections.abc import Sequence

from torch.optim import Optimizer

from samerun._agent.loop.batches import Batch, Pass, feed
from samerun._agent.loop.identity import serial
from samerun._agent.loop.signals import position
from samerun._agent.skim import workers

_RECENT_STEPS = 16
# A framework's loader holds a batch that `loop` has not seen yet.
_SPARE_BATCHES = 3


class RealSteps:
    """What is measured here depends on the script alone, so all ranks wake at the same step."""

    def __init__(self, ranges: Sequence[Sequence[int]]) -> None:
        bounds = [bound for pair in ranges for bound in pair]
        if not ranges or bounds[0] or bounds != sorted(bounds) or any(start == stop for start, stop in ranges):
            raise ValueError(f"real_steps must be sorted ranges that are not empty, from step 0 on, not {ranges}")
        self.last_start = ranges[-1][0]
        self.batches_held = 0
        self.has_no_loader = True
        self._ahead = collections.deque(range(start, stop) for start, stop in ranges)
        self._recent: collections.deque[int] = collections.deque(maxlen=_RECENT_STEPS)
        self._batches_with_workers = 0
        self._steps_per_batch = self._optimizers = 1

    @property
    def start(self) -> float:
        """Of the range that is under way, or else of the next."""
        return self._ahead[0].start if self._ahead else math.inf

    @property
    def wakes_at(self) -> float:
        """A step may use the forward and backward passes that came before another optimizer's step."""
        return self.start - (self._optimizers - 1)

    @property
    def reads_from(self) -> float:
        # A thread that reads ahead may not have got far when its batches were counted.
        batches = 2 * self.batches_held + self._batches_with_workers + _SPARE_BATCHES
        return self.wakes_at - batches * max(self._steps_per_batch, self._optimizers)

    def note_step(self, optimizer: Optimizer) -> None:
        self._recent.append(serial(optimizer))
        self._optimizers = len(set(self._recent))
        while self._ahead and self._ahead[0].stop <= position().steps:
            self._ahead.popleft()

    def note_trained(self, batch: Batch) -> None:
        self.has_no_loader &= batch.source is None

    def note_held_batches(self) -> None:
        """After a real step: those that the script has already fetched for later ones."""
        for source in feed().passes:
            if "trained" in source.uses:
                self.batches_held = max(self.batches_held, sum(batch.use == "waiting" for batch in source.queue))

    def note_pass(self, source: Pass) -> None:
        self._batches_with_workers = max(self._batches_with_workers, workers.batches_ahead(source.loader))

    def note_steps_between_batches(self, steps: int) -> None:
        self._steps_per_batch = max(self._steps_per_batch, steps)
