"""Each loader's passes across a run's replicas, and what identifies a sample in them."""

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from samerun._core.findings import Location
from samerun._core.record import schema
from samerun._core.record.layout import unpack
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream


@dataclass(eq=False)
class Share:
    """One rank's part of an epoch. With no loader, `source` is None and it holds the whole run."""

    stream: Stream
    source: schema.Pass | None
    batches: list[schema.Samples]

    @property
    def size(self) -> int:
        return sum(batch.size for batch in self.batches)

    @property
    def complete(self) -> bool:
        """The pass ran to its end, and all of it was recorded."""
        if self.source is None:
            return self.stream.finished and self.size == self.stream.status.samples
        if end := self.stream.pass_ends.get(self.source.id):
            return end.samples == self.size
        return len(self.batches) == self.source.batches

    @property
    def planned(self) -> int | None:
        """How many samples the pass has, within a batch, even if it was not seen to its end."""
        if self.complete:
            return self.size
        # A stream is read to its end even while skimming, and counted beyond the samples that a record describes.
        is_read = self.source and self.source.iterable and not (self.stream.skim and self.stream.skim.unread_stream)
        if self.source and is_read and (end := self.stream.pass_ends.get(self.source.id)):
            return end.samples
        return self.source.batches * self.batches[0].size if self.source and self.source.batches else None

    @property
    def augmented(self) -> bool:
        return any(batch.draws for batch in self.batches)

    @property
    def built_at(self) -> Location | None:
        sites = (self.source.loader_site, self.source.site) if self.source else (self.batches[0].site,)
        return self.stream.location(*sites)

    @property
    def iterated_at(self) -> Location | None:
        return self.stream.location(self.source.site, self.source.loader_site) if self.source else self.built_at


@dataclass(eq=False)
class Epoch:
    shares: list[Share]

    @property
    def first(self) -> Share:
        return self.shares[0]

    @property
    def complete(self) -> bool:
        return all(share.complete for share in self.shares)

    @property
    def size(self) -> int:
        return sum(share.size for share in self.shares)

    @property
    def global_batch(self) -> int:
        return sum(max(batch.size for batch in share.batches) for share in self.shares)

    def is_indexed(self, reference: "Epoch | None" = None) -> bool:
        """Whether an index means the same sample on every rank."""
        sources = [share.source for share in self.shares if share.source and share.batches[0].indices is not None]
        if len(sources) < len(self.shares) or len({source.length for source in sources}) > 1:
            return False
        if len({source.dataset for source in sources}) == 1:
            return True
        # A data set may hold its rank or a generator, and still have the same samples in the same places.
        whole = reference and reference.first.source
        if reference is None or not whole or whole.length != sources[0].length:
            return False
        return self.first.augmented or not any(_holds_others_samples(share, reference) for share in self.shares)

    def keys(self, reference: "Epoch | None" = None) -> list[list[list[Hashable]]]:
        """By rank and batch. Empty batches where the samples could not be read."""
        indexed = self.is_indexed(reference)
        augmented = any(share.augmented for share in self.shares)
        return [[_keys(batch, indexed, augmented) for batch in share.batches] for share in self.shares]


def contents(batch: schema.Samples, coarse: bool = False) -> list[tuple[int, ...]]:
    return list(zip(*map(unpack, batch.coarse if coarse else batch.fields), strict=True))


def _holds_others_samples(share: Share, reference: Epoch) -> bool:
    """Whether the rank has the reference's samples, but many at other indices."""
    known = _indices_by_content(reference)
    pairs = [pair for batch in share.batches for pair in zip(batch.indices or (), contents(batch), strict=False)]
    moved = [index not in known[content] for index, content in pairs if content in known]
    return sum(moved) > 0.1 * len(pairs)


@functools.lru_cache(maxsize=4)
def _indices_by_content(epoch: Epoch) -> dict[tuple[int, ...], set[int]]:
    found: dict[tuple[int, ...], set[int]] = {}
    for batch in (batch for share in epoch.shares for batch in share.batches):
        for index, content in zip(batch.indices or (), contents(batch), strict=False):
            found.setdefault(content, set()).add(index)
    return found


def _keys(batch: schema.Samples, indexed: bool, augmented: bool) -> list[Hashable]:
    if not indexed or batch.indices is None:
        return list(contents(batch))
    if augmented or not batch.fields or len(batch.indices) != batch.size:
        return list(batch.indices)
    return list(zip(batch.indices, contents(batch), strict=True))


def shares_by_loader(stream: Stream, training: bool = True) -> list[list[Share]]:
    """A loader that is built again for each epoch counts as one."""
    by_pass: dict[int | None, list[schema.Samples]] = {}
    for batch in stream.training if training else (b for b in stream.all(schema.Samples) if not b.training):
        by_pass.setdefault(batch.source, []).append(batch)
    loose = by_pass.pop(None, [])
    trained = {batch.source for batch in stream.training}
    loaders: dict[Hashable, list[Share]] = {}
    for number, batches in by_pass.items():
        source = stream.passes[number or 0]
        if training or number not in trained:
            key = stream.place(source.loader_site), source.length, source.own_length
            loaders.setdefault(key, []).append(Share(stream, source, batches))
    if training:
        return list(loaders.values()) or ([[Share(stream, None, loose)]] if loose else [])
    by_place: dict[Hashable, dict[int, list[schema.Samples]]] = {}
    for batch in loose:
        by_place.setdefault(stream.place(batch.site, 2), {}).setdefault(batch.step, []).append(batch)
    return [*loaders.values(), *([Share(stream, None, b) for b in steps.values()] for steps in by_place.values())]


@functools.lru_cache(maxsize=4)
def training_loaders(run: Run) -> list[list[Epoch]]:
    by_rank = [shares_by_loader(stream) for stream in run.replicas]
    return [[Epoch(list(shares)) for shares in zip(*loader, strict=False)] for loader in zip(*by_rank, strict=False)]


def paired_loaders(candidate: Run, reference: Run | None) -> Iterator[tuple[list[Epoch], list[Epoch] | None]]:
    own, theirs = training_loaders(candidate), training_loaders(reference) if reference else []
    for number, epochs in enumerate(own):
        yield epochs, theirs[number] if len(theirs) == len(own) else None


def first_of(epochs: list[Epoch] | None) -> Epoch | None:
    return epochs[0] if epochs else None


def small_ids(rows: list[list[Hashable]], most: int = 256) -> list[list[int]]:
    """For pictures: samples numbered by first appearance."""
    numbers: dict[Hashable, int] = {}
    return [[numbers.setdefault(key, len(numbers)) for key in row[:most]] for row in rows]
