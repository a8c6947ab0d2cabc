"""A data loader whose global batches and augmentation are the same at any number of processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from samerun._core.errors import SamerunError
from samerun._tensors.hashing import mix
from samerun.invariant import streams
from samerun.invariant.replicas import Replicas
from samerun.invariant.sampler import Deal, Sampler, require_counts, steps_per_epoch
from samerun.invariant.step import Step


class Loader:
    """The optimizer steps of a whole run, from step `start` to the end of the last epoch.

    Each sample comes once per epoch. To resume, at any number of processes, pass the number of steps done as
    `start`. Every process of `group` must build the loader, unless `alone` keeps all the data on this one.
    Other options go to `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch: int,
        *,
        epochs: int = 1,
        accumulation: int = 1,
        start: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        group: "dist.ProcessGroup | None" = None,
        alone: bool = False,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise SamerunError(f"Loader needs a data set with a length and an index, not {type(dataset).__name__}")
        if taken := sorted(options.keys() & {"batch_size", "sampler", "batch_sampler", "generator", "in_order"}):
            raise SamerunError(f"Loader chooses the batches itself: leave out {', '.join(taken)}")
        require_counts(global_batch=global_batch, epochs=epochs, accumulation=accumulation)
        require_counts(0, start=start)
        self.steps_per_epoch = steps_per_epoch(len(dataset), global_batch, drop_last)
        steps = range(start, epochs * self.steps_per_epoch)
        if start > steps.stop:
            raise SamerunError(f"cannot start at step {start}: {epochs} epochs have {steps.stop} steps")
        self._replicas = replicas = Replicas() if alone else Replicas.of(group)
        key = streams.stream("order")
        _require_agreement(
            replicas,
            {"seed": key, "data set length": len(dataset), "global_batch": global_batch, "epochs": epochs}
            | {"accumulation": accumulation, "start": start, "shuffle": shuffle, "drop_last": drop_last},
        )
        order = key if shuffle else None
        self._sampler = Sampler(
            len(dataset), global_batch, order, drop_last, steps, accumulation, replicas.rank, replicas.size
        )
        self._batches = DataLoader(
            _MicroBatches(dataset, collate_fn, streams.stream("augmentation")),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_unchanged,
            # Or each pass would take a number from the global generator.
            generator=torch.Generator(),
            **options,
        )
        self._finished = False

    def __len__(self) -> int:
        return len(self._sampler.steps)

    def __iter__(self) -> Iterator[Step]:
        if self._finished and self._sampler.order is not None:
            raise SamerunError(
                "a second pass would repeat the order and the noise: give Loader `epochs`, and loop once"
            )
        parts = []
        for deal, batch in self._batches:
            parts.append((deal, batch))
            if len(parts) == self._sampler.accumulation:
                yield Step(parts, self._replicas, ends_epoch=(deal.step + 1) % self.steps_per_epoch == 0)
                parts = []
        self._finished = True


@dataclass(eq=False)
class _MicroBatches(Dataset[tuple[Deal, Any]]):
    """Loads each sample with the global generators set for that sample and epoch."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    key: int

    def __getitem__(self, deal: Deal) -> tuple[Deal, Any]:
        with streams.borrowed_host():
            samples = []
            for index in deal.indices:
                streams.seed_host(mix(self.key, deal.epoch, index))
                samples.append(self.dataset[index])
            return deal, self.collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch


def _require_agreement(replicas: Replicas, settings: dict[str, int]) -> None:
    first, *others = replicas.gather(settings)
    for rank, other in enumerate(others, 1):
        if differing := [name for name in first if other[name] != first[name]]:
            raise SamerunError(f"ranks 0 and {rank} differ in {', '.join(differing)}: every process needs the same")
