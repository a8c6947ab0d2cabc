"""Records loaders' passes, and which samples are trained on and evaluated."""

import contextlib
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches, loaders
from samerun._agent.loop.batches import Batch, Pass
from samerun._agent.loop.loaders import Fetch
from samerun._agent.loop.signals import position
from samerun._agent.recorder.draw_events import fetch_draws
from samerun._agent.recorder.recording import guarded, recorder
from samerun._agent.user_code import user_stack
from samerun._core.record import schema
from samerun._core.record.layout import pack
from samerun._tensors import fingerprints
from samerun._tensors.access import is_readable, local

# What bounds the record of a long run. Later passes keep their first batch, which shows a repeated order.
_MOST_SAMPLES = {True: schema.MOST_TRAINED, False: schema.MOST_EVALUATED}
_MOST_COARSE = 4096
_MOST_PASSES = 256
_MOST_BATCHES_WITH_DRAWS = 512

_samplers_built_at = WeakIdKeyDictionary()


class _Seen:
    def __init__(self) -> None:
        self.samples = {True: 0, False: 0}
        self.batches = 0
        self.in_pass: dict[int, int] = {}
        self.recorded: set[int] = set()


def _length(dataset: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    return None


def is_recorded(source: Pass) -> bool:
    return source.number < _MOST_PASSES


@guarded
def _begin(source: Pass) -> None:
    if not is_recorded(source):
        return
    record, loader = recorder(), source.loader
    base, _ = loaders.behind_subsets(loader.dataset, subclasses=True)
    samplers = list(loaders.samplers_of(loader))
    built = [
        _samplers_built_at[s] for s in samplers if isinstance(s, torch.utils.data.Sampler) and s in _samplers_built_at
    ]
    record.state(_Seen).in_pass[source.number] = 0
    record.add(
        schema.Pass(
            id=source.number,
            step=position().steps,
            loader_site=record.site(source.built_at),
            site=record.site(source.iterated_at),
            iterable=isinstance(loader.dataset, IterableDataset),
            length=_length(base),
            own_length=_length(loader.dataset),
            batches=None if isinstance(loader.dataset, IterableDataset) else _length(loader),
            dataset=fingerprints.dataset_digest(base),
            shuffles=any(getattr(s, "shuffle", None) is True or "Random" in type(s).__name__ for s in samplers),
            replacement=any(getattr(sampler, "replacement", None) is True for sampler in samplers),
            workers=loader.num_workers,
            dispatched=source.dispatched,
            sampler_site=record.site(built[0]) if built else schema.NO_SITE,
            subset=_subset_digest(loader.dataset),
        )
    )


def _subset_digest(dataset: Any) -> int | None:
    if not isinstance(dataset, Subset):
        return None
    spread = range(0, len(dataset), len(dataset) // 64 + 1)
    return zlib.crc32(str(loaders.behind_subsets(dataset, spread, subclasses=True)[1]).encode())


@guarded
def _end(source: Pass) -> None:
    seen = recorder().state(_Seen).in_pass
    if source.number in seen:
        recorder().add(schema.PassEnd(source.number, seen[source.number]))


@guarded
def _collating(fetch: Fetch, samples: Any) -> None:
    worker = get_worker_info()
    fetch.notes["worker"] = worker and worker.id
    # A worker cannot know whether its batch is for training, and does its share of the work in parallel.
    if fetch.by_sample and (worker or not _is_full(True) or not torch.is_grad_enabled()):
        fetch.notes["columns"] = fingerprints.sample_columns(samples)


def _is_full(training: bool) -> bool:
    return recorder().state(_Seen).samples[training] >= _MOST_SAMPLES[training]


@guarded
def _delivered(batch: Batch) -> None:
    record = recorder()
    record.status.batches += 1
    seen, source = record.state(_Seen), batch.source
    if source is not None and source.number in seen.in_pass:
        seen.in_pass[source.number] += batch.size
        if source.number not in seen.recorded:
            batches.trained.connect(_trained)
        if source.number not in seen.recorded or not _is_full(not source.evaluates):
            # The data set may be gone by the time that the batch is used.
            dataset, indices = source.loader.dataset, batch.indices
            if indices and isinstance(dataset, Subset):
                indices = loaders.indices_behind_subsets(dataset, batch, subclasses=True)
            batch.notes["indices"] = indices
    if record.status.batches % 16 == 0 and record.is_open and not record.is_fresh():
        record.sync()


@guarded
def _trained(batch: Batch) -> None:
    write(batch, True)
    seen = recorder().state(_Seen)
    # Until a pass delivers its first batch.
    if _is_full(True) and all(s.number in seen.recorded or not is_recorded(s) for s in batches.feed().passes):
        batches.trained.release(_trained)


def write(batch: Batch, training: bool) -> None:
    record, source = recorder(), batch.source
    seen = record.state(_Seen)
    if source is not None and source.number not in seen.in_pass:
        return
    if seen.samples[training] >= _MOST_SAMPLES[training] and (source is None or source.number in seen.recorded):
        return
    event = schema.Samples(
        source=source.number if source else None,
        step=position().steps,
        size=batch.size,
        window=position().backwards,
        training=training,
        shape=list(batch.shape),
        site=record.site(batch.stack),
        worker=batch.notes.get("worker"),
        seeded=bool(batch.notes.get("seeded")),
        parts=batch.parts,
    )
    if source is not None:
        seen.recorded.add(source.number)
        event.indices = batch.notes.get("indices")
    if seen.batches < _MOST_BATCHES_WITH_DRAWS:
        event.draws = fetch_draws(batch.notes)
    with_coarse = training and seen.samples[training] < _MOST_COARSE
    seen.samples[training] += batch.size
    seen.batches += training

    def finish(columns: list[list[fingerprints.Digests]]) -> None:
        if all(len(column) == batch.size for column in columns):
            event.fields = [pack([exact for exact, _ in column]) for column in columns]
            event.coarse = [pack([coarse for _, coarse in column]) for column in columns if with_coarse]
        record.add(event)

    rows: list[Tensor] = [local(tensor) for tensor in batch.rows if is_readable(tensor)]
    if rows:
        record.when_read(rows, lambda tensors: finish(fingerprints.row_columns(tensors)))
    else:
        finish(batch.notes.get("columns", []))


def _build_sampler(call: Call, sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    _samplers_built_at[sampler] = user_stack(skip_constructors_of=sampler)
    call(sampler, *args, **kwargs)


def install() -> None:
    loaders.pass_begun.connect(_begin)
    loaders.pass_ended.connect(_end)
    loaders.collating.connect(_collating)
    batches.delivered.connect(_delivered)
    batches.trained.connect(_trained)
    batches.evaluated.connect(guarded(lambda batch: write(batch, False)))
    intercept("torch.utils.data:DistributedSampler.__init__", Layer.RECORDER, _build_sampler)
