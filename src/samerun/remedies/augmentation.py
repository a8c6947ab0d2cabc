"""Seeds every generator in the data pipeline for each sample and epoch, in loader workers too.

Seeding comes before the data set is asked for the sample, so a data set that seeds for itself has the last word.
A fetch's keys travel with its indices, which reaches workers that are spawned or that outlive an epoch.
"""

import collections
import contextlib
import math
import numbers
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch.utils.data import Subset
from torch.utils.weak import WeakIdKeyDictionary

from samerun.inject.intercept import Call, Layer, intercept
from samerun.invariant.keyed import mix
from samerun.loop import draws, loaders
from samerun.loop.draws import Draw, drawn_shape
from samerun.loop.signals import PerReplica, thread
from samerun.remedies import generators, keying, loading, noise, notes, progress, replicas
from samerun.remedies.keying import CannotKey

_CODE = "shared-augmentation"


@dataclass
class _Keys:
    epoch: int
    batch: int
    samples: list[int]
    by_index: bool
    collating: bool = False
    generators: list[Any] = field(default_factory=list)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)


class _Indices(list[Any]):
    keys: _Keys


class _Index(int):
    keys: _Keys


@dataclass
class _Pass:
    loader: Any
    key: int | None = None
    by_index: bool = False
    batches: int = 0


class _Current(threading.local):
    keys: _Keys | None = None


_current = _Current()
_passes = WeakIdKeyDictionary()
_reachable = WeakIdKeyDictionary()
_begun: PerReplica[collections.Counter[tuple[int, str]]] = PerReplica(collections.Counter)
# Lines that draw once for each sample: in a collate function, or, as measured, in an IterableDataset.
_per_sample_lines: set[str] = set()


def _reset(call: Call, iterator: Any, /, loader: Any, *args: Any, **kwargs: Any) -> None:
    _passes[iterator] = _Pass(loader)
    call(iterator, loader, *args, **kwargs)


def _start(call: Call, iterator: Any, /, loader: Any) -> None:
    _passes[iterator] = _Pass(loader)
    call(iterator, loader)


def _key_of_pass(loader: Any) -> int:
    """A sampler's epoch is right even where a run resumes in the middle of one."""
    given = (getattr(sampler, "epoch", None) for sampler in loading.samplers_of(loader))
    epoch = next((number for number in given if isinstance(number, int)), progress.step())
    which = epoch, type(loader.dataset).__name__
    _begun()[which] += 1
    return mix(progress.seed(), "augmentation", *which, _begun()[which])


def _next_index(call: Call, iterator: Any, /) -> Any:
    current: _Pass | None = _passes.get(iterator)
    if current is None or thread.fetch is not None or loading.evaluates(current.loader):
        return call(iterator)
    if current.key is None:
        current.key, current.by_index = _key_of_pass(current.loader), loading.names_its_samples(current.loader)
    index = call(iterator)
    if not isinstance(index, list | numbers.Integral):
        return index
    listed: list[Any] = index if isinstance(index, list) else [index]
    if current.by_index:
        ids = loading.behind_subsets(current.loader.dataset, listed)
    else:
        first = mix(_owner(current.loader), current.batches) >> 1
        ids = list(range(first, first + len(listed)))
    carrier = _Indices(index) if isinstance(index, list) else _Index(index)
    carrier.keys = _Keys(current.key, current.batches, ids, current.by_index)
    current.batches += 1
    return carrier


def _owner(loader: Any) -> int:
    given = (getattr(sampler, "rank", None) for sampler in loading.samplers_of(loader))
    place = replicas.place() or (dist.get_rank(),)
    return next((rank for rank in given if isinstance(rank, int)), place[0])


class _SeededData:
    """Stands in for the data set during one fetch."""

    def __init__(self, dataset: Any, keys: _Keys) -> None:
        self._dataset, self._keys = dataset, keys

    def __getitem__(self, index: Any) -> Any:
        generators.reseed_all(self._keys.generators, mix(self._keys.epoch, *self._keys.samples))
        return self._dataset[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        keys, base = self._keys, self._dataset
        while type(base) is Subset:
            base = base.dataset
        if getattr(base, "__getitems__", None):
            keys.by_index = False
            generators.reseed_all(keys.generators, mix(keys.epoch, *keys.samples))
            return self._dataset.__getitems__(indices)
        fetched = []
        for index, sample in zip(indices, keys.samples, strict=True):
            generators.reseed_all(keys.generators, mix(keys.epoch, sample))
            fetched.append(self._dataset[index])
        return fetched


def _fetch(call: Call, fetcher: Any, index: Any, /) -> Any:
    if not isinstance(index, _Indices | _Index):
        return call(fetcher, index)
    keys, dataset = index.keys, fetcher.dataset
    with contextlib.ExitStack() as stack:
        # A stream's draws may be choosing its samples, in a way that ranks and workers must agree on.
        if not hasattr(fetcher, "dataset_iter"):
            if _reachable.get(fetcher, (None,))[0] != keys.epoch:
                _reachable[fetcher] = keys.epoch, generators.reachable_from(dataset, fetcher.collate_fn)
            keys.generators = _reachable[fetcher][1]
            stack.enter_context(generators.borrowed(keys.generators))
            stack.callback(setattr, fetcher, "dataset", dataset)
            fetcher.dataset = _SeededData(dataset, keys)
        stack.callback(setattr, _current, "keys", _current.keys)
        _current.keys = keys
        return call(fetcher, list(index) if isinstance(index, list) else int(index))


def _collating(fetch: loaders.Fetch, samples: Any) -> None:
    if (keys := _current.keys) is not None:
        keys.collating, keys.samples = True, keys.samples[: fetch.size or None]
        # One draw for a whole batch, such as an image size, is then one for the whole global batch.
        generators.reseed_all(keys.generators, mix(keys.epoch, "collate", keys.batch))


def _draw(draw: Draw, proceed: Callable[[], Any]) -> Any:
    keys = _current.keys
    if keys is None:
        return proceed()
    if keys.generators and not keys.collating:
        if not keys.counts and any(draw.generator is generator for generator in keys.generators):
            keys.counts["told"] = 1
            _tell(keys)
        return proceed()
    line = noise.line_of(draw)
    earlier = keys.counts[line]
    keys.counts[line] += 1
    if not keys.collating and line not in _per_sample_lines:
        if draw.kind == "noise":
            notes.could_not(_CODE, "an IterableDataset's draws are left alone unless a check found that they repeat")
        return proceed()
    try:
        return _for_these_samples(draw, keys, line, earlier)
    except CannotKey:
        return proceed()


def _for_these_samples(draw: Draw, keys: _Keys, line: str, earlier: int) -> Any:
    key, size = mix(keys.epoch, line, earlier), len(keys.samples)
    if earlier and earlier + 1 >= size:
        _per_sample_lines.add(line)
    if line not in _per_sample_lines and not earlier:
        if draw.kind in ("permutation", "dropout"):
            raise CannotKey
        with generators.borrowed([draw.generator]):
            result = draw.run()
        shape = drawn_shape(draw, result)
        if math.prod(shape) < max(size, 2):
            raise CannotKey
        with contextlib.suppress(CannotKey):
            result = keying.keyed_numbers(draw, result, key, keys.samples, 0)
            draw.keyed_by = hash((key, *keys.samples))
            _tell(keys)
            return result
    result = noise.salted(draw, mix(key, *keys.samples))
    draw.keyed_by = hash((key, *keys.samples))
    keys.by_index = False
    _tell(keys)
    return result


def _tell(keys: _Keys) -> None:
    notes.changed(_CODE, "the data pipeline's generators are seeded for each sample and epoch")
    if not keys.by_index:
        notes.could_not(
            _CODE,
            "some draws cannot be tied to a sample's index. They never repeat, but change with the number of processes",
        )


def install(measured: Mapping[str, Any]) -> None:
    _per_sample_lines.update(measured.get("augmentation", ()))
    iterator, fetch = "torch.utils.data.dataloader:_BaseDataLoaderIter", "torch.utils.data._utils.fetch"
    intercept(f"{iterator}.__init__", Layer.REMEDY, _start)
    intercept(f"{iterator}._reset", Layer.REMEDY, _reset)
    intercept(f"{iterator}._next_index", Layer.REMEDY, _next_index)
    intercept(f"{fetch}:_MapDatasetFetcher.fetch", Layer.REMEDY, _fetch)
    intercept(f"{fetch}:_IterableDatasetFetcher.fetch", Layer.REMEDY, _fetch)
    loaders.collating.connect(_collating)
    draws.handle(Layer.REMEDY, _draw)
