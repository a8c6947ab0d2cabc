"""Which samples each step trains on, and how they are dealt. Nothing here has a state."""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from samerun._core.errors import SamerunError
from samerun._tensors import hashing


@dataclass(frozen=True)
class Deal:
    """One process's micro-batch. A filler repeats a sample where there are too few to go round, and counts as none."""

    step: int
    epoch: int
    global_size: int
    indices: list[int]
    is_filler: bool


@dataclass(frozen=True)
class Sampler:
    """Global batches that depend on `order` (a key, or None not to shuffle), and not on the number of processes."""

    samples: int
    global_batch: int
    order: int | None
    drop_last: bool
    steps: range
    accumulation: int
    rank: int
    processes: int

    def __len__(self) -> int:
        return len(self.steps) * self.accumulation

    def __iter__(self) -> Iterator[Deal]:
        per_epoch = steps_per_epoch(self.samples, self.global_batch, self.drop_last)
        indices = None
        for step in self.steps:
            epoch, place = divmod(step, per_epoch)
            if indices is None or place == 0:
                indices = self._indices(epoch)
            batch = indices[place * self.global_batch : (place + 1) * self.global_batch]
            own = batch.tensor_split(self.processes)[self.rank]
            for part in own.tensor_split(self.accumulation):
                yield Deal(step, epoch, len(batch), (part if len(part) else batch[:1]).tolist(), not len(part))

    def _indices(self, epoch: int) -> torch.Tensor:
        indices = torch.arange(self.samples, device="cpu")
        if self.order is None:
            return indices
        # Unlike `randperm`, this uses the whole key and is the same in every version of PyTorch. It has no ties.
        return hashing.long_words(hashing.mix(self.order, epoch), indices, indices.shape).argsort()


def steps_per_epoch(samples: int, global_batch: int, drop_last: bool) -> int:
    steps = samples // global_batch if drop_last else -(-samples // global_batch)
    if steps == 0:
        raise SamerunError(f"{samples} samples do not fill one global batch of {global_batch}")
    return steps


def require_counts(least: int = 1, **counts: int) -> None:
    for name, value in counts.items():
        if not isinstance(value, numbers.Integral) or value < least:
            raise SamerunError(f"{name} must be a whole number of at least {least}, not {value!r}")
