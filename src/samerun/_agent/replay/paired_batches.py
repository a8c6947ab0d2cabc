"""Gives a loader's batches the lead's samples: by their indices where it can, so that its own code makes them.

Where it cannot, its own samples are described, and then replaced by the lead's before they are collated. Those are
pickled, since a data set may return anything. The files never leave the check's private folder.
"""

import collections
import functools
import json
import pickle
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches, loaders
from samerun._agent.loop.batches import Batch, Pass
from samerun._agent.loop.loaders import Collation, Fetch
from samerun._agent.loop.signals import thread
from samerun._agent.replay import (
    current_samples,
    dataset_contents,
    paired_rows,
    pipeline_settings,
    saved_bytes,
    seeding,
    stage,
)
from samerun._agent.replay.current_samples import OneSample, making
from samerun._agent.replay.pickled_samples import in_place_of, pickled
from samerun._agent.skim.session import is_near
from samerun._agent.user_code import Stack
from samerun._core.replay import Sample, Sampled
from samerun._tensors import fingerprints
from samerun._tensors.access import tensors_in
from samerun._tensors.keyed import mix
from samerun._tensors.sketches import of_sample

_MOST_INDICES = 200_000


@dataclass
class _Reading:
    """A training pass: its loader, which of that loader's passes it is, and how far it has come."""

    loader: int
    number: int
    collated: int = 0
    made: int = 0
    # The batches whose indices are in `sampled`.
    noted: int = 0
    # Where one rank reads for all: the ids that are next.
    waiting: collections.deque[int] = field(default_factory=collections.deque)
    sampled: Sampled | None = None


class _Indices(list[int]):
    """Into the data set behind any Subset. They go to a loader's worker with the samples' ids."""

    ids: list[int]
    in_pass = 0
    is_leads = False
    one_by_one = False


class _Counted:
    """A sampler's batches, with their number in the pass, which skimming may move on."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._source, self.taken = source, 0

    def __iter__(self) -> "_Counted":
        return self

    def __next__(self) -> Any:
        found = next(self._source)
        self.taken += 1
        return found


_readings: weakref.WeakKeyDictionary[Pass, _Reading] = weakref.WeakKeyDictionary()
_passes: collections.Counter[int] = collections.Counter()
_indices_kept = 0


def _place(stack: Stack) -> list[tuple[str, int, int | None]]:
    return [(Path(frame.file).name, frame.line, frame.column) for frame in stack]


def _begin(source: Pass) -> None:
    loop = json.dumps([_place(source.built_at), _place(source.iterated_at)])
    if (loader := current_samples.loader_of(stage.deals(), loop, source.number)) is None:
        return
    if stage.told.census:
        dataset_contents.take(loader, source.loader)
    if not _passes[loader]:
        pipeline_settings.note(source.loader.dataset, source.loader.collate_fn)
    _readings[source] = _Reading(loader, _passes[loader])
    _passes[loader] += 1


def _next_index(call: Call, iterator: Any, /) -> Any:
    source = loaders.source_of(iterator)
    if source is None or source.dispatched or iterator._dataset_kind or not iterator._auto_collation:
        return call(iterator)
    if not isinstance(iterator._sampler_iter, _Counted):
        iterator._sampler_iter = _Counted(iterator._sampler_iter)
    reading = _readings.get(source)
    try:
        given = call(iterator)
    except StopIteration:
        if reading and reading.sampled:
            reading.sampled.complete = iterator._sampler_iter.taken == reading.noted
        raise
    if (numbers := loaders.numbers_of(given)) is None or not hasattr(iterator._dataset, "__len__"):
        return given
    dataset, own = loaders.behind_subsets(iterator._dataset, numbers)
    indices = _Indices(own)
    if reading is None:
        indices.ids = [current_samples.EVALUATED + index % len(dataset) for index in own]
        return indices
    batch = iterator._sampler_iter.taken - 1
    _note_sampled(reading, source, own, iterator._dataset, batch)
    indices.ids = current_samples.ids_of(reading.loader, reading.number, batch, len(own))
    indices.in_pass = batch
    indices.one_by_one = stage.deals()[reading.loader].augmented
    name = f"index {reading.loader} of {len(dataset)}"
    offers = zip(indices.ids, own, strict=False)
    theirs = [saved_bytes.for_sample(name, sample, str(index).encode) for sample, index in offers]
    if theirs and None not in theirs:
        indices[:], indices.is_leads = map(int, theirs), True  # type: ignore[arg-type]
    return indices


def _note_sampled(reading: _Reading, source: Pass, indices: list[int], dataset: Any, batch: int) -> None:
    """A pass of which a part is skimmed, or left out here, is never complete."""
    global _indices_kept
    if batch == 0 and _indices_kept < _MOST_INDICES:
        reading.sampled = Sampled(
            reading.loader, [], len(loaders.behind_subsets(dataset)[0]), _weights_of(source.loader)
        )
        if type(dataset) is Subset:
            reading.sampled.subset = loaders.behind_subsets(dataset, list(range(len(dataset))))[1]
            _indices_kept += len(dataset) // 2
        stage.report.sampled.append(reading.sampled)
    elif batch != reading.noted or _indices_kept >= _MOST_INDICES:
        reading.sampled = None
    if reading.sampled is not None:
        reading.sampled.indices += indices
        reading.noted, _indices_kept = batch + 1, _indices_kept + len(indices)


def _weights_of(loader: Any) -> int | None:
    for sampler in loaders.samplers_of(loader):
        if isinstance(weights := getattr(sampler, "weights", None), Tensor) and weights.numel():
            return fingerprints.of_tensor((weights.double() / weights.max()).type(torch.float16))
    return None


def _fetch(call: Call, fetcher: Any, indices: Any, /) -> Any:
    fetch: Fetch | None = thread.fetch
    if not isinstance(indices, _Indices):
        return call(fetcher, indices)
    dataset, _ = loaders.behind_subsets(fetcher.dataset)
    if fetch is None:
        return fetcher.collate_fn([dataset[index] for index in indices])
    fetch.notes.update({"ids": indices.ids, "indexed": indices.is_leads, "in pass": indices.in_pass})
    fetch.notes["behind subsets"] = True
    many = getattr(dataset, "__getitems__", None)
    if many and not (indices.one_by_one and indices.ids):
        return fetcher.collate_fn(many(list(indices)))
    samples: list[Any] = []
    for place, index in enumerate(indices):
        # A sample that only this side has is left to its own draws, so that it can be found again by its content.
        is_keyed = indices.ids and (indices.ids[0] >= current_samples.EVALUATED or indices.is_leads)
        fetch.notes["making"] = OneSample(indices.ids[place]) if is_keyed else None
        samples += many([index]) if many else [dataset[index]]
    fetch.notes.pop("making", None)
    return fetcher.collate_fn(samples)


class _Dealer(Collation):
    def pack(self, samples: Any) -> Any:
        return _Packed(samples)

    def collate(self, fetch: Fetch, source: Pass, collate: Call) -> Any:
        samples, reading = fetch.data.samples, _readings.get(source)
        if reading is None:
            return _collated(collate, samples, fetch.notes)
        seeding.end_setup()
        deal = stage.deals()[reading.loader]
        in_pass = fetch.notes.get("in pass", reading.made // (deal.width if deal.dispatched else 1))
        fetch.notes["occasion"] = mix(reading.loader, reading.number, in_pass // deal.each_step)
        reading.made += 1
        if not (fetch.by_sample and isinstance(samples, list)):
            return _whole_batch(collate(samples), fetch, reading)
        ids = fetch.notes["ids"] if "ids" in fetch.notes else _next_ids(reading, len(samples))
        is_indexed = fetch.notes.get("indexed", False)
        if ids and is_near() and (stage.told.substitute or stage.told.traced_turn is not None):
            described = zip(ids, map(of_sample, samples), strict=True)
            stage.report.samples += [Sample(reading.loader, *pair, is_indexed) for pair in described]
        if ids and is_near() and stage.told.substitute:
            samples, ids = _substituted(samples, ids)
        elif not is_indexed:
            ids = []
        fetch.notes["ids"] = ids
        return _collated(collate, samples, fetch.notes)


def _substituted(samples: list[Any], ids: list[int]) -> tuple[list[Any], list[int]]:
    if stage.told.pin and not stage.told.pin.supply:
        return samples, ids
    own = list(map(pickled, samples))
    offers = zip(ids, own, strict=True)
    theirs = [saved_bytes.content_of("sample", sample, functools.partial(bytes, one)) for sample, one in offers]
    return (samples, []) if None in theirs else (list(map(in_place_of, own, theirs)), ids)  # type: ignore[arg-type]


def _next_ids(reading: _Reading, size: int) -> list[int]:
    deal = stage.deals()[reading.loader]
    if not deal.dispatched:
        reading.collated += 1
        return current_samples.ids_of(reading.loader, reading.number, reading.collated - 1, size)
    while len(reading.waiting) < size:
        for place in range(deal.width):
            reading.waiting += current_samples.ids_of(reading.loader, reading.number, reading.collated, place=place)
        reading.collated += 1
    return [reading.waiting.popleft() for _ in range(size)]


def _whole_batch(data: Any, fetch: Fetch, reading: _Reading) -> Any:
    tensors = [tensor for _, tensor in tensors_in(data) if tensor.dim() > stage.told.axis]
    ids = _next_ids(reading, tensors[0].shape[stage.told.axis]) if tensors else []
    fetch.notes["ids"] = ids if is_near() else []
    return paired_rows.deal_nested(data, ids, reading.loader, "batch") if fetch.notes["ids"] else data


def _collated(collate: Call, samples: Any, notes: dict[str, Any]) -> Any:
    if not notes.get("ids"):
        return collate(samples)
    making.collating = notes
    try:
        return collate(_Followed(samples, notes["ids"]))
    finally:
        making.collating = making.collated = None


class _Followed(list[Any]):
    """Says which sample a collate function's loop is at, so that what it draws there can be keyed by that sample."""

    def __init__(self, samples: list[Any], ids: list[int]) -> None:
        super().__init__(samples)
        # By identity, since the function may sort them.
        self._ids = dict(zip(map(id, samples), ids, strict=False))

    def __iter__(self) -> Iterator[Any]:
        ids, outer = self._ids, making.collated
        try:
            for sample in super().__iter__():
                making.collated = OneSample(ids[id(sample)]) if id(sample) in ids else None
                yield sample
        finally:
            making.collated = outer


class _Packed:
    """Not a list, so that a loader neither pins it nor sends each tensor through shared memory."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __getstate__(self) -> bytes:
        return pickled(self.samples)

    def __setstate__(self, state: bytes) -> None:
        self.samples = pickle.loads(state)


def _label(batch: Batch) -> None:
    if batch.source is None or (reading := _readings.get(batch.source)) is None:
        return
    seeding.end_setup()
    if batch.source.dispatched:
        batch.notes["ids"] = current_samples.ids_of(
            reading.loader, reading.number, batch.source.delivered - 1, batch.size
        )
    if "ids" in batch.notes:
        batch.notes["loader"] = reading.loader
        current_samples.note_delivery(batch)
    # Lightning and Trainer know a loader's length, and never ask for the batch after its last.
    if reading.sampled is not None and _is_exhausted(batch.source, reading):
        reading.sampled.complete = True


def _is_exhausted(source: Pass, reading: _Reading) -> bool:
    try:
        return reading.noted == len(source.loader)
    except TypeError:
        return False


def install() -> None:
    loaders.collation = _Dealer()
    loaders.pass_begun.connect(_begin)
    batches.delivered.connect(_label)
    intercept("torch.utils.data.dataloader:_BaseDataLoaderIter._next_index", Layer.REPLAY, _next_index)
    intercept("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch", Layer.REPLAY, _fetch)
