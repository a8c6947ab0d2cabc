"""Ranks train on the same samples in one pass.

Why it matters: N ranks then do one rank's work: a step holds fewer different samples, and an epoch repeats each.
Usual cause: no `DistributedSampler`, or an `IterableDataset` that ignores the rank.
Not reported: a sampler's padding; rows that are equal in the data set itself; sampling with replacement;
tensor-parallel and pipeline ranks.
"""

from samerun._core.findings import Finding
from samerun._driver.evidence.epochs import Epoch, first_of, paired_loaders
from samerun._driver.evidence.overlap import find_overlap
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import NEEDS_SAMPLES, Outcomes, advice, related

ORDER = 21
PART = "data"
NEEDS = (_needs.SEVERAL_RANKS,)
EXPLAINS = (
    "length-mismatch",
    "sampling-mismatch",
    "evaluation-mismatch",
    "missing-samples",
)
_EPOCHS = 3


def check(runs: Runs) -> Outcomes:
    run = runs.candidate
    if len(run.replicas) < 2:
        return
    loaders = list(paired_loaders(run, runs.reference))
    if not any(epochs[0].keys()[0][0] for epochs, _ in loaders):
        yield NEEDS_SAMPLES
    for epochs, reference in loaders:
        overlaps = (find_overlap(epoch, first_of(reference)) for epoch in epochs[:_EPOCHS])
        if overlap := next(filter(None, overlaps), None):
            first = overlap.epoch.first
            yield Finding(
                "duplicate-samples",
                "every rank trains on the same batches"
                if overlap.identical_batches
                else "ranks train on the same samples",
                location=first.built_at,
                label="does not divide the data among the ranks",
                evidence={
                    "candidate": f"{overlap.seen:,} samples on {run.describe()} hold "
                    f"{overlap.distinct:,} different ones",
                    "samples_by_rank": overlap.picture,
                },
                related=related((first.iterated_at, "read here"), besides=first.built_at),
                fix=_fix(run, overlap.epoch),
            )


def _fix(run: Run, epoch: Epoch) -> str:
    source = epoch.first.source
    if source is None:
        return "give each rank its own rows: slice the order with `[rank::world_size]`, or seed the sampling by rank"
    if source.iterable:
        return "shard the stream in `__iter__`, as in `itertools.islice(samples, rank, None, world_size)`"
    if source.replacement:
        return "give the sampler a generator with another seed on each rank"
    return advice(
        run,
        "pass `sampler=DistributedSampler(dataset)`, and call `sampler.set_epoch(epoch)` in each epoch",
        accelerate="pass the loader through `accelerator.prepare`, and use the one that it returns",
        lightning="leave `use_distributed_sampler=True`, or give the loader a `DistributedSampler`",
    )
