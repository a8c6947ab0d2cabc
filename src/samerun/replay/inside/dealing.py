"""Deals the lead's samples to a loader's batches, before they are collated.

Samples are pickled, since a data set may return anything. The files never leave the check's private folder.
"""

import collections
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from samerun.inject.intercept import Call
from samerun.loop import batches, loaders
from samerun.loop.batches import Batch, Pass
from samerun.loop.loaders import Collation, Fetch
from samerun.loop.tensors import tensors_in
from samerun.replay.inside import rows, stage, store

_read: collections.Counter[int] = collections.Counter()
_delivered: collections.Counter[int] = collections.Counter()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A row of a data set is a view, and would bring the whole data set along.
        if type(value) is Tensor and value.layout is torch.strided and value.dtype is not torch.bfloat16:
            return torch.from_numpy, (value.detach().cpu().clone().numpy(),)
        return NotImplemented


def _pickled(sample: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(sample)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        stage.give_up(f"the samples cannot be pickled, so they cannot be given to the other side ({error})")
    return buffer.getvalue()


def _loader_of(source: Pass | None) -> int | None:
    return next((n for n, deal in enumerate(stage.deals()) if source and source.number in deal.passes), None)


def _dealt(own: Any, sample: int) -> Any:
    path = store.path_of("sample", sample)
    if stage.told.lead and not path.exists():
        store.publish(path, _pickled(own))
    return pickle.loads(path.read_bytes()) if path.exists() else own


class _Dealer(Collation):
    def pack(self, samples: Any) -> Any:
        return _Packed(samples)

    def collate(self, fetch: Fetch, source: Pass, collate: Call) -> Any:
        samples, loader = fetch.data.samples, _loader_of(source)
        if loader is None:
            return collate(samples)
        by_sample = fetch.by_sample and isinstance(samples, list)
        data = None if by_sample else collate(samples)
        tensors = [tensor for _, tensor in tensors_in(data) if tensor.dim() > stage.told.axis]
        count = len(samples) if by_sample else tensors[0].shape[stage.told.axis] if tensors else 0
        ids = stage.deals()[loader].reads[_read[loader] : _read[loader] + count]
        _read[loader] += count
        if not ids or len(ids) < count:
            return collate(samples) if by_sample else data
        if not by_sample:
            return rows.deal_nested(data, ids, f"loader {loader}")
        stage.collating = ids
        try:
            return collate(_Followed([_dealt(own, sample) for own, sample in zip(samples, ids, strict=True)], ids))
        finally:
            stage.collating = stage.in_hand = None


class _Followed(list[Any]):
    """Says which sample a collate function's loop is at, so that what it draws there can be keyed by that sample."""

    def __init__(self, samples: list[Any], ids: list[int]) -> None:
        super().__init__(samples)
        # By identity, since the function may sort them.
        self._ids = dict(zip(map(id, samples), ids, strict=True))

    def __iter__(self) -> Iterator[Any]:
        ids, outer = self._ids, stage.in_hand
        try:
            for sample in super().__iter__():
                stage.in_hand = (ids[id(sample)], collections.Counter()) if id(sample) in ids else None
                yield sample
        finally:
            stage.in_hand = outer


class _Packed:
    """Not a list, so that a loader neither pins it nor sends each tensor through shared memory."""

    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __getstate__(self) -> bytes:
        return _pickled(self.samples)

    def __setstate__(self, state: bytes) -> None:
        self.samples = pickle.loads(state)


def _label(batch: Batch) -> None:
    loader = _loader_of(batch.source)
    if loader is not None:
        planned = stage.deals()[loader].batches
        batch.notes["ids"] = planned[_delivered[loader]] if _delivered[loader] < len(planned) else []
        _delivered[loader] += 1


def install() -> None:
    loaders.collation = _Dealer()
    batches.delivered.connect(_label)
