"""The ids of the samples that this process is working on."""

import collections
import inspect
import sys
import threading
import traceback
import weakref
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from samerun._agent.loop.batches import Batch, feed
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import stage
from samerun._core.replay import Deal, nested

_LOADERS = 16
_PASS = 1 << 36
# An evaluation's samples are known by their indices.
EVALUATED = 1 << 62


@dataclass
class OneSample:
    """While a data set makes a sample, or a collate function is at one: how often each function has drawn for it."""

    id: int
    drawn: collections.Counter[str] = field(default_factory=collections.Counter)


class _Making(threading.local):
    """What a thread does to a batch before the training loop has it."""

    # While the replay collates: the batch's notes, and the sample that the collate function is at.
    collating: dict[str, Any] | None = None
    collated: OneSample | None = None
    # The batch that a loader gave this thread last, and the generators that were running then.
    newest: weakref.ref[Batch] | None = None
    generators: Collection[CodeType] = ()


making = _Making()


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
    return nested(list(range(start + place * size, start + (place + 1) * size)), deal.block)


def has_no_loader() -> bool:
    return not stage.told.deals[0][0].loops


def loader_of(deals: list[Deal], loop: str, number: int) -> int | None:
    return next((n for n, deal in enumerate(deals) if loop in deal.loops and number not in deal.untrained), None)


def loose_ids(number: int) -> list[int]:
    return ids_of(0, 0, number) if stage.deals() else []


def note_delivery(batch: Batch) -> None:
    making.newest = weakref.ref(batch)
    making.generators = {code for code in _running() if code.co_flags & inspect.CO_GENERATOR}


def _running() -> Iterator[CodeType]:
    return (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is not globals())


def reads_ahead() -> bool:
    trainer = feed().trainer or threading.main_thread()
    return trainer is not threading.current_thread() and (making.newest or making.collating) is not None


def being_made() -> dict[str, Any] | None:
    """The notes of a batch that is being collated, or transformed by a prefetcher ahead of the loop."""
    if making.collating is not None:
        return making.collating
    batch = None if making.newest is None else making.newest()
    if batch is None or batch.use != "waiting" or "loader" not in batch.notes or thread.module_depth:
        return None
    is_prefetcher = making.generators and any(code in making.generators for code in _running())
    return batch.notes if is_prefetcher or reads_ahead() else None


def occasion() -> int:
    """The same on both sides for all batches of one step."""
    return int((being_made() or {}).get("occasion", stage.turn()))


def current_batch() -> tuple[Hashable, list[int]]:
    """Something that stands for the batch in hand, and its samples' ids."""
    if (notes := being_made()) is not None:
        return notes.setdefault("token", object()), notes["ids"]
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
