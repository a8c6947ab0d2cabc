"""The ids of the samples that this process is working on."""

import collections
from collections.abc import Hashable
from dataclasses import dataclass, field

from samerun._agent.loop.batches import Batch, feed
from samerun._agent.loop.signals import position
from samerun._agent.replay import stage
from samerun._core.replay import Deal

_LOADERS = 16
_PASS = 1 << 36
# An evaluation's samples are known by their indices.
EVALUATED = 1 << 62


@dataclass
class OneSample:
    """While a data set makes a sample, or a collate function is at one: how often each function has drawn for it."""

    id: int
    drawn: collections.Counter[str] = field(default_factory=collections.Counter)


# Set while the replay collates a batch, which is before the script has it.
collating: list[int] | None = None
collated: OneSample | None = None


def ids_of(loader: int, number: int, batch: int, size: int | None = None, place: int | None = None) -> list[int]:
    """For a batch of the pass `number`. Empty where it does not have the size that was planned."""
    deal = stage.deals()[loader]
    place = deal.place if place is None else place
    passes = deal.table[place if deal.dispatched else 0]
    if number < len(passes) and batch < len(passes[number]):
        planned = passes[number][batch]
        return planned if size in (None, len(planned)) else []
    size = deal.size if size is None else size
    first = (1 + number * _LOADERS + loader) * _PASS
    if deal.pool:
        return [-first - slot % deal.pool for slot in range(size)]
    start = first + batch * deal.width * deal.size
    if deal.interleaved:
        return list(range(start + place, start + deal.width * size, deal.width))
    return list(range(start + place * size, start + (place + 1) * size))


def has_no_loader() -> bool:
    return not stage.told.deals[0][0].loops


def loader_of(deals: list[Deal], loop: str, number: int) -> int | None:
    return next((n for n, deal in enumerate(deals) if loop in deal.loops and number not in deal.untrained), None)


def loose_ids(number: int) -> list[int]:
    return ids_of(0, 0, number) if stage.deals() else []


def current_batch() -> tuple[Hashable, list[int]]:
    """Something that stands for the batch in hand, and its samples' ids."""
    if collating is not None:
        return ("collating", collating[0], id(collating)), collating
    if has_no_loader():
        return position().backwards, loose_ids(feed().loose_batches)
    batch = feed().current()
    if batch is None:
        return None, []
    ids = batch.notes.get("ids", [])
    return (batch, batch.part), ids if batch.part is None else ids[batch.part.start : batch.part.stop]


def training_batch() -> tuple[Hashable, list[int]]:
    batch, ids = current_batch()
    return batch, [] if ids and ids[0] >= EVALUATED else ids


def is_fresh(batch: Batch | None) -> bool:
    """A training batch that no backward pass has used yet."""
    return batch is not None and batch.use != "trained" and "loader" in batch.notes
