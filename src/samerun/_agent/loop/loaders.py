"""Follows DataLoaders: their passes, and each fetch, in loader workers too."""

import collections
import functools
import numbers
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent import frameworks
from samerun._agent.frameworks.base import Framework
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.batches import Batch, Pass, feed
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import PerReplica, Signal, contained, thread
from samerun._agent.user_code import is_users, user_stack
from samerun._tensors.access import tensors_in
from samerun._tensors.sample_axis import rows_of


@dataclass
class Fetch:
    """One call for a batch. It travels with the batch, so what a worker noted reaches the training process."""

    indices: list[int] | None
    # False where the data set yields whole batches.
    by_sample: bool
    size: int = 0
    notes: dict[str, Any] = field(default_factory=dict)
    data: Any = None

    def pin_memory(self) -> "Fetch":
        self.data = torch.utils.data._utils.pin_memory.pin_memory(self.data)
        return self


class Collation:
    """Lets the replay change a batch's samples before they are collated, in the training process."""

    def pack(self, samples: Any) -> Any:
        raise NotImplementedError

    def collate(self, fetch: Fetch, source: Pass, collate: Call) -> Any:
        raise NotImplementedError


class _Collate:
    def __init__(self, function: Call) -> None:
        self.function = function

    def __call__(self, samples: Any) -> Any:
        fetch: Fetch | None = thread.fetch
        if fetch is None:
            return self.function(samples)
        fetch.size = len(samples) if fetch.by_sample else 0
        collating(fetch, samples)
        return self.function(samples) if collation is None else collation.pack(samples)


class _Outer:
    """A framework's loader that reads ahead of the script, through a DataLoader of its own."""

    def __init__(self, source: Pass) -> None:
        self.source = source
        self.fetches: collections.deque[Fetch] = collections.deque()


pass_begun: Signal[[Pass]] = Signal()
pass_ended: Signal[[Pass]] = Signal()
collating: Signal[[Fetch, Any]] = Signal()
collation: Collation | None = None

_SETTINGS = frozenset(vars(DataLoader(())))  # type: ignore[arg-type]
_DATASET_WRAPPERS = frameworks.every(lambda one: one.dataset_wrappers)
_LOADING_MODULES = frameworks.every(lambda one: one.loading_modules)
_built_at = WeakIdKeyDictionary()
_sources: ByIdentity[Pass | _Outer] = ByIdentity()
_outers: PerReplica[list[_Outer]] = PerReplica(list)


def _build(call: Call, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    call(loader, *args, **kwargs)
    # Frameworks rebuild a loader around its data set; the user's own line is where its batch size is set.
    others = () if _called_by_user() else reversed(list(_built_at.items()))
    stack = next((stack for other, stack in others if _dataset_of(other) is _dataset_of(loader)), None)
    _built_at[loader] = user_stack() if stack is None else stack


def _dataset_of(loader: Any) -> Any:
    dataset = loader.dataset
    return dataset.dataset if type(dataset).__name__ in _DATASET_WRAPPERS else dataset


def is_a_frameworks(sampler_or_dataset: Any) -> bool:
    return type(sampler_or_dataset).__module__ in _LOADING_MODULES


def _called_by_user() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and not is_users(frame):
        if frame.f_code.co_name not in ("_build", "wrapper", "__init__"):
            return False
        frame = frame.f_back
    return True


def _begin(loader: Any, iterator: Any, dispatched: bool = False) -> Pass:
    source = Pass(feed().passes_begun, [weakref.ref(loader)], _built_at.get(loader, ()), user_stack(), dispatched)
    source.iterator = None if iterator is None else weakref.ref(iterator)
    source.begun_without_gradients = not torch.is_grad_enabled()
    feed().begin(source)
    pass_begun(source)
    return source


def _end(source: Pass) -> None:
    if not source.complete:
        source.complete = True
        pass_ended(source)


def _follow(iterator: Any, loader: Any) -> None:
    if thread.fetch is not None:
        return
    if _outers():
        _sources[iterator] = _outers()[-1]
        return
    source = _sources[iterator] = _begin(loader, iterator)
    # An iterator outlives its loader in `for batch in DataLoader(...)`. But where the loader holds the iterator, the
    # cycle would keep both, and their workers, so the iterator gets the loader's settings alone.
    holds_iterator = loader.persistent_workers or type(loader).__iter__ is not DataLoader.__iter__
    iterator._samerun_loader = _settings_of(loader) if holds_iterator else loader
    source.loaders.append(weakref.ref(iterator._samerun_loader))


def _settings_of(loader: Any) -> Any:
    twin = object.__new__(DataLoader)
    vars(twin).update({name: value for name, value in vars(loader).items() if name in _SETTINGS}, _iterator=None)
    return twin


def _start_iterator(call: Call, iterator: Any, /, loader: Any) -> None:
    _follow(iterator, loader)
    call(iterator, loader)
    if iterator in _sources:
        iterator._collate_fn = _Collate(iterator._collate_fn)


def _restart_iterator(call: Call, iterator: Any, /, loader: Any, first_iter: bool = False) -> None:
    if not first_iter:
        _follow(iterator, loader)
    call(iterator, loader, first_iter)


def _fetch(call: Call, fetcher: Any, index: Any, /) -> Any:
    if not isinstance(fetcher.collate_fn, _Collate):
        return call(fetcher, index)
    fetch = Fetch(numbers_of(index), fetcher.auto_collation)
    outer, thread.fetch = thread.fetch, fetch
    try:
        fetch.data = call(fetcher, index)
    finally:
        thread.fetch = outer
    return fetch


def numbers_of(index: Any) -> list[int] | None:
    listed = index if type(index) is list or not hasattr(index, "tolist") else index.tolist()
    if not isinstance(listed, list):
        return None
    if set(map(type, listed)) == {int}:
        return listed.copy()
    numbered = all(isinstance(one, numbers.Integral) or getattr(one, "ndim", None) == 0 for one in listed)
    return list(map(int, listed)) if numbered else None


def _next(call: Call, iterator: Any, /) -> Any:
    owner = _sources.get(iterator)
    if owner is None:
        return call(iterator)
    source = owner.source if isinstance(owner, _Outer) else owner
    try:
        if owner is source:
            feed().asking(source)
        fetch = call(iterator)
    except StopIteration:
        if owner is source:
            _end(source)
        raise
    # An iterator with fetchers of its own, as litdata has, only shows whole batches.
    fetch, collate = (fetch, _own(iterator)) if isinstance(fetch, Fetch) else _whole(Fetch(None, False), fetch)
    data = _collated(source, fetch, collate)
    if isinstance(owner, _Outer):
        owner.fetches.append(fetch)
    else:
        _deliver(source, fetch, data)
    return data


def _whole(fetch: Fetch, batch: Any) -> tuple[Fetch, Call]:
    fetch.data = batch if collation is None else collation.pack(batch)
    return fetch, lambda data: data


def _collated(source: Pass, fetch: Fetch, collate: Call) -> Any:
    data, fetch.data = fetch.data if collation is None else collation.collate(fetch, source, collate), None
    return data


def source_of(iterator: Any) -> Pass | None:
    owner = _sources.get(iterator)
    return owner.source if isinstance(owner, _Outer) else owner


def samplers_of(loader: Any) -> Iterator[Any]:
    """Outermost first."""
    pending = [loader._index_sampler]
    for _ in range(8):
        if pending and (sampler := pending.pop()) is not None:
            yield sampler
            inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler", "_sampler"))
            pending.extend(found for found in inner if found is not None)


def behind_subsets(dataset: Any, indices: Sequence[int] = (), *, subclasses: bool = False) -> tuple[Any, list[int]]:
    """The data set that a split was taken from, and the indices there. A subclass may have a transform of its own."""
    while type(dataset) is Subset or (subclasses and isinstance(dataset, Subset)):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, list(map(int, indices))


def indices_behind_subsets(dataset: Any, batch: Batch, *, subclasses: bool = False) -> list[int]:
    """The replay has gone behind the plain ones already."""
    dataset = behind_subsets(dataset)[0] if batch.notes.get("behind subsets") else dataset
    return behind_subsets(dataset, batch.indices or (), subclasses=subclasses)[1]


def _own(iterator: Any) -> Call:
    function: Call = iterator._collate_fn.function
    return function


@contained
def _deliver(source: Pass, fetch: Fetch | None, data: Any) -> None:
    batch = Batch(0, source) if fetch is None else Batch(fetch.size, source, fetch.indices, fetch.notes)
    if not batch.size:
        batch.rows = rows_of([tensor for _, tensor in tensors_in(data)])
        batch.shape = tuple(batch.rows[0].shape) if batch.rows else ()
        batch.size = len(batch.indices) if batch.indices else batch.shape[0] if batch.shape else 1
    feed().deliver(batch, data)


def _iterate_outer(framework: Framework, call: Call, loader: Any, /) -> Iterator[Any]:
    inner = call(loader)
    base, dispatched = framework.inner_loader(loader)
    outer = _Outer(_begin(base, inner, dispatched))
    while True:
        feed().asking(outer.source)
        _outers().append(outer)
        try:
            data = next(inner)
        except StopIteration:
            _end(outer.source)
            return
        finally:
            _outers().pop()
        if dispatched:
            outer.fetches.clear()
        _deliver(outer.source, outer.fetches.popleft() if outer.fetches else None, data)
        yield data


def _iterate_rebatched(framework: Framework, call: Call, loader: Any, /) -> Any:
    base, _ = framework.inner_loader(loader)
    return call(loader) if base is None or thread.fetch is not None else _rebatched(base, call(loader))


def _rebatched(base: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """All that makes a batch is one fetch, so the loader inside is not followed."""
    source = _begin(base, None)
    while True:
        feed().asking(source)
        fetch = thread.fetch = Fetch(None, False)
        try:
            batch = next(batches)
        except StopIteration:
            break
        finally:
            thread.fetch = None
        data = _collated(source, *_whole(fetch, batch))
        _deliver(source, fetch, data)
        yield data
    _end(source)


def install() -> None:
    loader, fetch = "torch.utils.data.dataloader", "torch.utils.data._utils.fetch"
    intercept(f"{loader}:DataLoader.__init__", Layer.RECORDER, _build)
    intercept(f"{loader}:_BaseDataLoaderIter.__init__", Layer.RECORDER, _start_iterator)
    intercept(f"{loader}:_BaseDataLoaderIter._reset", Layer.RECORDER, _restart_iterator)
    intercept(f"{loader}:_BaseDataLoaderIter.__next__", Layer.RECORDER, _next)
    intercept(f"{fetch}:_MapDatasetFetcher.fetch", Layer.RECORDER, _fetch)
    intercept(f"{fetch}:_IterableDatasetFetcher.fetch", Layer.RECORDER, _fetch)
    for framework in frameworks.ALL:
        for target in framework.reading_ahead:
            intercept(target, Layer.RECORDER, functools.partial(_iterate_outer, framework))
        for target in framework.rebatching:
            intercept(target, Layer.RECORDER, functools.partial(_iterate_rebatched, framework))
