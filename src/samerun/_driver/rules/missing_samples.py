"""Samples that the reference trains on reach no rank.

Why it matters: each epoch of the candidate is a part of the reference's, so it learns from less, for less long.
Usual cause: the data is divided among the ranks twice, such as by file and then by a `DistributedSampler`.
Not reported: `drop_last` losing under one global batch; sampling with replacement; a pass that was not finished.
"""

import itertools

from samerun._core.findings import Finding
from samerun._driver.evidence.epochs import Epoch, paired_loaders
from samerun._driver.evidence.overlap import fresh_prefix
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules._kit import NEEDS_REFERENCE, Outcomes, Unchecked, advice, named, side

ORDER = 22
EXPLAINS = (
    "length-mismatch",
    "sampling-mismatch",
    "evaluation-mismatch",
)
TOPICS = ("missing",)
PART = "data"


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
        return
    if runs.candidate.missing_ranks:
        yield Unchecked("it needs the record of every rank")
        return
    for epochs, references in paired_loaders(runs.candidate, runs.reference):
        if references is None:
            yield Unchecked("the sides train from different numbers of loaders")
            continue
        own, theirs = epochs[0], references[0]
        counts = _coverage(own, theirs), _coverage(theirs, None)
        if own.first.source is None and own.complete and theirs.complete and counts[1] is not None:
            # A run that is merely shorter has as many different samples as the reference had by then.
            counts = counts[0], _distinct_in_first(theirs, own.size)
        if own.first.source and own.first.source.iterable and not (own.complete and theirs.complete):
            # A stream may hold equal samples, so a count of different ones is not set against a count of all.
            counts = _planned(own), _planned(theirs)
        if counts[1] is None and counts[0] is not None and _has_at_most(runs.reference, theirs, counts[0]):
            continue
        if counts[0] is None or counts[1] is None:
            if not (runs.candidate.finished and runs.reference.finished):
                yield Unchecked(
                    "no epoch ended in the part that was observed, and the loader has no length", replay_settles=True
                )
        elif counts[1] - counts[0] >= _allowance(own, theirs):
            span = "an epoch" if own.first.source else "the run"
            yield Finding(
                "missing-samples",
                f"{1 - counts[0] / counts[1]:.0%} of the reference's samples reach no rank in {span}",
                location=own.first.built_at,
                label="covers only a part of the data",
                evidence={
                    side("reference", runs.reference): f"{counts[1]:,} different samples",
                    side("candidate", runs.candidate): f"{counts[0]:,} different samples",
                },
                fix=advice(
                    runs.candidate,
                    "divide the data among the ranks once only: by file or slice, or with a `DistributedSampler`",
                    accelerate="`accelerator.prepare` shards the loader, so do not also shard the data yourself",
                    trainer="`Trainer` shards the data set, so do not also shard it yourself",
                    lightning="Lightning adds a `DistributedSampler`: pass it the whole data set, or set "
                    "`use_distributed_sampler=False`",
                ),
            )


def _planned(epoch: Epoch) -> int | None:
    planned = [share.planned for share in epoch.shares]
    return None if None in planned else sum(filter(None, planned))


def _coverage(epoch: Epoch, reference: Epoch | None) -> int | None:
    if not epoch.complete:
        return _planned(epoch)
    source, keys = epoch.first.source, epoch.keys(reference)
    if not keys[0][0] or (source and source.replacement):
        return epoch.size
    if source is None and len({tuple(batch.shape[1:]) for batch in epoch.first.batches}) > 1:
        # Padding makes one sample look like many.
        return None
    return len(set(itertools.chain.from_iterable(itertools.chain(*keys))))


def _distinct_in_first(epoch: Epoch, samples: int) -> int:
    in_order = (key for batches in zip(*epoch.keys(), strict=False) for batch in batches for key in batch)
    return len(set(itertools.islice(in_order, samples)))


def _has_at_most(run: Run, epoch: Epoch, samples: int) -> bool:
    """Skimmed steps' samples are not told apart, but they are counted."""
    total = sum(stream.status.samples for stream in run.replicas)
    return epoch.first.source is None and run.skimmed_to_end and total <= samples


def _allowance(own: Epoch, theirs: Epoch) -> float:
    source = own.first.source
    # Each worker of an iterable data set drops a last batch of its own.
    dropped = max(own.global_batch, theirs.global_batch) * (max(source.workers, 1) if source and source.iterable else 1)
    if source is not None and fresh_prefix(theirs.keys())[0] >= 0.9 * theirs.size:
        return dropped
    return dropped + 0.1 * (_coverage(theirs, None) or 0)


def name(runs: Runs, gap: Gap) -> Finding:
    return named(
        "missing-samples",
        gap,
        "covers other samples than the reference",
        "read all of the reference's data, and divide it among the ranks once only",
    )
