"""A pipeline's first and last stage read other samples in one step.

Why it matters: the first stage's inputs are trained against the targets of other samples.
Usual cause: a sampler or a shuffle that is keyed by the global rank, not the data-parallel one.
Not reported: what the stages in between read; other draws for the same samples, which stay unverified.
"""

from samerun._core.findings import Finding
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import Outcomes, Unchecked

ORDER = 9
PART = "data"


def applies(runs: Runs) -> bool:
    return runs.candidate.first.parallel("pipeline") is not None


def check(runs: Runs) -> Outcomes:
    by_rank = {stream.rank: stream for stream in runs.candidate.streams}
    splits = filter(None, (stream.parallel("pipeline") for stream in by_rank.values()))
    for ends in sorted({(split.ranks[0], split.ranks[-1]) for split in splits}):
        first, last = (by_rank[rank].training if rank in by_rank else [] for rank in ends)
        pairs = [(one, other) for one, other in zip(first, last, strict=False) if one.source is not None]
        unequal = [(one, other) for one, other in pairs if one.fields != other.fields or one.draws]
        unequal = [(one, other) for one, other in unequal if (one.fields, one.indices) != (other.fields, other.indices)]
        if parted := next((one for one, other in unequal if one.indices != other.indices), None):
            stream = by_rank[ends[0]]
            yield Finding(
                "stage-mismatch",
                f"in step {parted.step + 1:,}, the first stage has other samples than the last",
                location=stream.location(stream.passes[parted.source or 0].loader_site),
                label="gives each stage its own samples",
                evidence={
                    "candidate": f"ranks {ends[0]} and {ends[1]} differ in {len(unequal):,} of {len(pairs):,} batches"
                },
                fix="shard and seed the sampler by the rank's place among the replicas, and not among all ranks",
            )
            return
        if unequal or not pairs:
            yield Unchecked("it was not seen that a pipeline's first and last stage have the same inputs and targets")
