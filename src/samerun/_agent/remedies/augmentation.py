"""Seeds the data set's generators for each sample and epoch, in loader workers too.

Generators that are equal stay equal, and a pass that the script would repeat number for number is repeated. Seeding
comes before the data set is asked for the sample, so a data set that seeds for itself has the last word. A fetch's keys
travel with its indices, which reaches workers that are spawned or that outlive an epoch.
"""

import collections
import contextlib
import math
import numbers
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset, Subset, get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import draws, loaders
from samerun._agent.loop.draws import Draw, drawn_shape
from samerun._agent.loop.generators import state_digest
from samerun._agent.loop.signals import PerReplica, thread
from samerun._agent.noise import keyed_draws, reseeding
from samerun._agent.noise.keyed_draws import CannotKey
from samerun._agent.remedies import loading, notes, progress, replicas, sample_noise
from samerun._core.remedies import Measured
from samerun._tensors.keyed import mix

_CODE = "shared-augmentation"
_MOST_REMEMBERED = 100_000


class Entangled(Exception):
    """A sample's draws are not its own business, so seeding for it would change what the script means."""


class OutOfStep(Entangled):
    """Equal generators were not drawn from alike. They may part for good, or meet again outside the sample."""


@dataclass
class Seeds:
    """For one pass. Generators that are equal have one key."""

    generators: list[Any]
    keys: list[int]
    used: set[int] = field(default_factory=set)

    def split(self) -> None:
        self.keys = [mix(key, self.keys[:place].count(key)) for place, key in enumerate(self.keys)]


class SeededData:
    def __init__(self, dataset: Any, seeds: Seeds, samples: Sequence[int]) -> None:
        self._dataset, self._seeds, self._samples = dataset, seeds, samples
        self._base = dataset
        while type(self._base) is Subset:
            self._base = self._base.dataset
        self._attributes = getattr(self._base, "__dict__", {})
        self._numbers = {name: value for name, value in self._attributes.items() if isinstance(value, numbers.Number)}
        self.by_sample = True

    def __getitem__(self, index: Any) -> Any:
        return self._made(lambda: self._dataset[index], *self._samples)

    def __getitems__(self, indices: list[Any]) -> Any:
        if getattr(self._base, "__getitems__", None):
            self.by_sample = False
            return self._made(lambda: self._dataset.__getitems__(indices), *self._samples)
        pairs = zip(indices, self._samples, strict=True)
        return [self._made(lambda: self._dataset[index], sample) for index, sample in pairs]  # noqa: B023

    def restore(self) -> None:
        for name, value in self._numbers.items():
            self._attributes[name] = value

    def _made(self, make: Callable[[], Any], *samples: int) -> Any:
        seeds = self._seeds
        for generator, key in zip(seeds.generators, seeds.keys, strict=True):
            reseeding.reseed(generator, mix(key, *samples))
        sharing = collections.Counter(seeds.keys)
        watched = [n for n, key in enumerate(seeds.keys) if n not in seeds.used or sharing[key] > 1]
        before = {place: state_digest(seeds.generators[place]) for place in watched}
        made = make()
        states = collections.defaultdict(set)
        for place in watched:
            now = state_digest(seeds.generators[place])
            if now != before[place]:
                seeds.used.add(place)
            # A global generator is often seeded like another, and then never drawn from.
            if now != before[place] or place >= len(reseeding.GLOBAL):
                states[seeds.keys[place]].add(now)
        if any(len(found) > 1 for found in states.values()):
            raise OutOfStep("generators that were seeded alike are not drawn from in step")
        if seeds.used and any(self._attributes.get(name) is not value for name, value in self._numbers.items()):
            raise Entangled("the data set carries numbers from one sample to the next")
        return made


@dataclass
class _PassKeys:
    own: int
    # The same for loaders that begin together.
    epoch: int
    by_index: bool
    # Of the global generators, and by its state, of each other one. None where nothing is to be seeded.
    globals: list[int] | None = None
    by_state: dict[int, int] = field(default_factory=dict)
    # The keys that an earlier pass had too.
    repeats: frozenset[int] = frozenset()


@dataclass
class _Keys:
    of_pass: _PassKeys
    samples: list[int]


class _Indices(list[Any]):
    keys: _Keys


class _Index(int):
    keys: _Keys


@dataclass
class _Pass:
    keys: _PassKeys | None = None
    batches: int = 0


@dataclass
class _Fetch:
    keys: _Keys
    is_stream: bool
    # Puts the generators back, once the samples are made.
    seeding: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    collating: bool = False
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    by_bookmark: dict[int, int] = field(default_factory=dict)


class _Current(threading.local):
    fetch: _Fetch | None = None


_current = _Current()
_passes = WeakIdKeyDictionary()
_seeds = WeakIdKeyDictionary()
_begun: PerReplica[collections.Counter[tuple[int, str]]] = PerReplica(collections.Counter)
# A generator's state and the samples that a pass began with -> its key, and the step.
_given: PerReplica[dict[Hashable, tuple[int, int]]] = PerReplica(dict)
# Set where a check found the fault: the lines of collate functions and streams that draw for each sample.
_measured: set[str] | None = None


def _begin(call: Call, iterator: Any, /, *args: Any, **kwargs: Any) -> None:
    _passes[iterator] = _Pass()
    call(iterator, *args, **kwargs)


def _keys_of_pass(iterator: Any, loader: Any, by_index: bool, first: list[int]) -> _PassKeys:
    # A sampler's epoch is right even where a run resumes in the middle of one.
    given = (getattr(s, "epoch", None) for s in loaders.samplers_of(loader) if not loading.is_never_advanced(s))
    epoch = next((number for number in given if isinstance(number, int)), progress.step())
    which = epoch, type(loader.dataset).__name__
    _begun()[which] += 1
    keys = _PassKeys(mix(progress.seed(), "augmentation", *which, _begun()[which]), progress.step(), by_index)
    if isinstance(loader.dataset, IterableDataset) or (_owner(loader) is None and _measured is None):
        return keys
    found = reseeding.reachable_from(loader.dataset)
    states = list(map(state_digest, found))
    if loader.num_workers:
        states[: len(reseeding.GLOBAL)] = (mix(iterator._base_seed, n) for n in range(len(reseeding.GLOBAL)))
    # Workers that last go on drawing, whatever the generators here say.
    afresh = _measured is not None or loader.persistent_workers
    chosen = []
    for place, state in enumerate(states):
        occasion, new = (state, afresh and keys.epoch, *first[:8]), (mix(keys.own, place), keys.epoch)
        is_full = len(_given()) >= _MOST_REMEMBERED
        chosen.append(_given().get(occasion, new) if is_full else _given().setdefault(occasion, new))
    keys.globals = [key for key, _ in chosen[: len(reseeding.GLOBAL)]]
    keys.by_state = {state: key for state, (key, _) in zip(states, chosen, strict=True)}
    keys.repeats = frozenset(key for key, step in chosen if step != keys.epoch)
    return keys


def _next_index(call: Call, iterator: Any, /) -> Any:
    current: _Pass | None = _passes.get(iterator)
    source = loaders.source_of(iterator)
    if current is None or source is None or thread.fetch is not None or loading.evaluates(source.loader):
        return call(iterator)
    index, loader = call(iterator), source.loader
    if not isinstance(index, list | numbers.Integral):
        return index
    listed: list[Any] = index if isinstance(index, list) else [index]
    by_index = current.keys.by_index if current.keys else loading.names_its_samples(loader)
    if by_index:
        ids = loaders.behind_subsets(loader.dataset, listed)[1]
    else:
        owner = _owner(loader)
        first = mix(dist.get_rank() if owner is None else owner, current.batches) >> 1
        ids = list(range(first, first + len(listed)))
    current.keys = current.keys or _keys_of_pass(iterator, loader, by_index, loaders.numbers_of(listed) or ids)
    carrier = _Indices(index) if isinstance(index, list) else _Index(index)
    carrier.keys = _Keys(current.keys, ids)
    current.batches += 1
    return carrier


def _owner(loader: Any) -> int | None:
    """None where other ranks may be meant to load the very same batches."""
    given = (getattr(sampler, "rank", None) for sampler in loaders.samplers_of(loader))
    place = replicas.place()
    return next((rank for rank in given if isinstance(rank, int)), place and place[0])


def _seeds_of(fetcher: Any, keys: _PassKeys) -> Seeds | None:
    if keys.globals is not None and _seeds.get(fetcher, (None,))[0] != keys.own:
        found = reseeding.reachable_from(fetcher.dataset)
        states = list(map(state_digest, found[len(keys.globals) :]))
        # Another state comes from a `worker_init_fn`.
        own = [keys.by_state.get(state, mix(state, keys.epoch)) for state in states]
        _seeds[fetcher] = keys.own, Seeds(found, [*keys.globals, *own])
    seeds: Seeds | None = _seeds.get(fetcher, (None, None))[1]
    return seeds


def _fetch(call: Call, fetcher: Any, index: Any, /) -> Any:
    if not isinstance(index, _Indices | _Index):
        return call(fetcher, index)
    keys, plain = index.keys, list(index) if isinstance(index, list) else int(index)
    outer, _current.fetch = _current.fetch, _Fetch(keys, is_stream=hasattr(fetcher, "dataset_iter"))
    try:
        while (seeds := _seeds_of(fetcher, keys.of_pass)) is not None:
            try:
                return _fetch_seeded(call, fetcher, plain, seeds, _current.fetch)
            except Entangled as reason:
                if isinstance(reason, OutOfStep) and _measured is not None:
                    seeds.split()
                    continue
                notes.could_not(_CODE, f"a data set's draws are left alone, since {reason}")
                _seeds[fetcher] = keys.of_pass.own, None
        return call(fetcher, plain)
    finally:
        _current.fetch = outer


def _fetch_seeded(call: Call, fetcher: Any, index: Any, seeds: Seeds, fetch: _Fetch) -> Any:
    dataset, of_pass = fetcher.dataset, fetch.keys.of_pass
    data = fetcher.dataset = SeededData(dataset, seeds, fetch.keys.samples)
    try:
        with fetch.seeding:
            fetch.seeding.enter_context(reseeding.borrowed(seeds.generators))
            batch = call(fetcher, index)
    except Entangled:
        data.restore()
        raise
    finally:
        fetcher.dataset = dataset
    # A state that comes again then shows that the script has put it back.
    for place in seeds.used if get_worker_info() is None else ():
        reseeding.next_number(seeds.generators[place])
    if used := {seeds.keys[place] for place in seeds.used}:
        _tell(of_pass.by_index and data.by_sample and used <= {*of_pass.by_state.values()})
        if used & of_pass.repeats:
            notes.could_not(_CODE, f"an epoch that the script augments as an earlier one stays so. {notes.MEASURE}")
    return batch


def _collating(fetch: loaders.Fetch, samples: Any) -> None:
    if (current := _current.fetch) is not None:
        current.seeding.close()
        current.collating, current.keys.samples = True, current.keys.samples[: fetch.size or None]


def _draw(draw: Draw, proceed: Callable[[], Any]) -> Any:
    fetch = _current.fetch
    if fetch is None:
        return proceed()
    if not (fetch.collating or fetch.is_stream):
        if fetch.keys.of_pass.globals is None:
            notes.could_not(_CODE, f"ranks that may share their batches are left alone. {notes.MEASURE}")
        return proceed()
    line = sample_noise.line_of(draw)
    if line not in (_measured or ()) or not reseeding.is_generator(draw.generator):
        # A stream's draws may be choosing its samples, and a collate function's may be ones that ranks must share.
        if draw.kind != "permutation":
            notes.could_not(_CODE, f"{line} is left alone, since it may not be drawing for a sample. {notes.MEASURE}")
        return proceed()
    earlier, samples = fetch.counts[line], fetch.keys.samples
    fetch.counts[line] += 1
    key = fetch.by_bookmark.setdefault(
        reseeding.next_number(draw.generator), mix(fetch.keys.of_pass.own, line, earlier)
    )
    draw.keyed_by = hash((key, *samples))
    if fetch.collating and draw.kind not in ("permutation", "dropout"):
        with contextlib.suppress(CannotKey):
            with reseeding.borrowed([draw.generator]):
                result = draw.run()
            if math.prod(drawn_shape(draw, result)) >= max(len(samples), 2):
                result = keyed_draws.keyed_numbers(draw, result, key, samples, 0)
                _tell(fetch.keys.of_pass.by_index)
                return result
    _tell(by_index=False)
    return keyed_draws.salted(draw, mix(key, *samples))


def _tell(by_index: bool) -> None:
    notes.changed(_CODE, "the data pipeline's generators are seeded for each sample and epoch")
    if not by_index:
        notes.could_not(
            _CODE,
            "some draws cannot be tied to a sample's index. They never repeat, but change with the number of processes",
        )


def install(measured: Measured) -> None:
    global _measured
    _measured = None if measured.augmentation is None else set(measured.augmentation)
    iterator, fetch = "torch.utils.data.dataloader:_BaseDataLoaderIter", "torch.utils.data._utils.fetch"
    intercept(f"{iterator}.__init__", Layer.REMEDY, _begin)
    intercept(f"{iterator}._reset", Layer.REMEDY, _begin)
    intercept(f"{iterator}._next_index", Layer.REMEDY, _next_index)
    intercept(f"{fetch}:_MapDatasetFetcher.fetch", Layer.REMEDY, _fetch)
    intercept(f"{fetch}:_IterableDatasetFetcher.fetch", Layer.REMEDY, _fetch)
    loaders.collating.connect(_collating)
    draws.handle(Layer.REMEDY, _draw)
