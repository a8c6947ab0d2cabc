"""Ranks disagree on a permutation or a train/validation split.

Why it matters: their shards overlap and leave samples out, or one rank trains on what another validates on.
Usual cause: a seed for each rank, added to vary dropout, that also drives the shuffle or the split; a split
that follows the order of a set.
Not reported: ranks that each shuffle a shard of their own.
"""

from collections.abc import Hashable

from samerun._core.findings import Finding, Location
from samerun._core.record import schema
from samerun._driver.evidence.epochs import Epoch, contents, first_of, paired_loaders, shares_by_loader
from samerun._driver.evidence.overlap import find_overlap
from samerun._driver.records.run import Run, Runs
from samerun._driver.records.stream import Stream
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, advice, related

ORDER = 20
PART = "data"
NEEDS = (_needs.SEVERAL_RANKS,)
EXPLAINS = (
    "length-mismatch",
    "sampling-mismatch",
    "input-mismatch",
    "evaluation-mismatch",
    "duplicate-samples",
    "missing-samples",
)
_FEWEST_LEAKED = 8


def check(runs: Runs) -> Outcomes:
    run = runs.candidate
    if len(run.replicas) < 2:
        return
    disputed = _disputed_permutations(run)
    leaked = _leaked(run) if disputed or runs.reference else 0
    for epochs, reference in paired_loaders(run, runs.reference):
        epoch = epochs[0]
        overlap = find_overlap(epoch, first_of(reference))
        own = (epoch.first.planned if epoch.first.source else overlap and overlap.seen // len(epoch.shares)) or 0
        sharded = [draw for draw in disputed if draw.shape[0] >= 1.4 * own > 0]
        if overlap and not overlap.identical_batches and (sharded or _has_other_lists(epoch, first_of(reference))):
            repeats = overlap.seen - overlap.distinct
            seen = f"{repeats:,} of {overlap.seen:,} samples in an epoch are another rank's too, and as many reach none"
            yield _finding(run, epoch, sharded, {"candidate": seen, "samples_by_rank": overlap.picture}, leaked)
        elif leaked > 2 * (_leaked(runs.reference, anywhere=True) if runs.reference else 0) + 2:
            whole = epoch.first.source.own_length or 0 if epoch.first.source else 0
            splits = [draw for draw in disputed if draw.shape[0] > whole]
            # A split can also come from a set's order or a random mask. Only a reference can vouch for those.
            if splits or (runs.reference and epoch.complete and leaked >= _FEWEST_LEAKED):
                yield _finding(run, epoch, splits, {}, leaked)


def _disputed_permutations(run: Run) -> list[schema.Draws]:
    def firsts(stream: Stream) -> dict[Hashable, schema.Draws]:
        draws = (draw for draw in reversed(stream.all(schema.Draws)) if draw.kind == "permutation" and draw.shape)
        return {(stream.place(draw.site, 4), draw.shape[0]): draw for draw in draws}

    lead, *others = map(firsts, run.replicas)
    disputed = [d for key, d in lead.items() if any(key in other and other[key].state != d.state for other in others)]
    return sorted(disputed, key=lambda draw: -draw.shape[0])


def _has_other_lists(epoch: Epoch, reference: Epoch | None) -> bool:
    """Each rank takes its share of a list that is not the others', as one that follows a set's order is not."""
    sources = [share.source for share in epoch.shares if share.source]
    if reference is None or not (epoch.complete and reference.complete) or len(sources) < len(epoch.shares):
        return False
    if len({(source.dataset, source.subset, source.own_length) for source in sources}) == 1:
        return False
    is_sharded = all(share.size < 0.9 * (share.source.own_length or 0) for share in epoch.shares if share.source)
    return is_sharded or _overlaps_by_chance(epoch, reference)


def _overlaps_by_chance(epoch: Epoch, reference: Epoch) -> bool:
    """Where the script cuts the shards itself, they overlap as independent samples do."""
    ranks, overlap = len(epoch.shares), find_overlap(epoch, reference)
    expected = (1 - 1 / ranks) ** ranks
    is_whole = abs(epoch.size - reference.size) <= epoch.global_batch
    return bool(overlap and is_whole and abs(1 - overlap.distinct / overlap.seen - expected) < 0.5 * expected)


def _leaked(run: Run, anywhere: bool = False) -> int:
    """Samples that the first rank evaluates on, and another trains on."""
    held_out = {
        key for shares in shares_by_loader(run.first, False) for batch in shares[0].batches for key in contents(batch)
    }
    trained = [{key for batch in stream.training for key in contents(batch)} for stream in run.replicas]
    if anywhere:
        return len(held_out & trained[0])
    return 0 if len(held_out & trained[0]) > 0.05 * len(held_out) else len(held_out & set().union(*trained[1:]))


def _finding(run: Run, epoch: Epoch, draws: list[schema.Draws], evidence: dict[str, object], leaked: int) -> Finding:
    stream, source = run.first, epoch.first.source
    location: Location | None = stream.location(draws[0].site) if draws else epoch.first.built_at
    if source and location and (loop := epoch.first.iterated_at) and loop.line == location.line:
        location = stream.location(source.sampler_site, source.loader_site)
    if leaked:
        evidence = {"validation": f"{leaked:,} of rank 0's held-out samples are trained on by other ranks", **evidence}
    return Finding(
        "split-mismatch",
        "ranks disagree on which samples are held out"
        if leaked and not draws
        else "ranks order the data differently before they divide it",
        location=location,
        label="differs from rank to rank",
        evidence=evidence,
        related=related(*((stream.location(draw.seed_site), "seeded here") for draw in draws[:1]), besides=location),
        fix=advice(
            run,
            "shuffle and split with a generator of its own, seeded alike on every rank (sort any set or listing "
            "first); keep the seed for each rank for noise only",
            trainer="give every process the same `seed` and `data_seed`; to vary dropout, reseed in `on_train_begin`",
        ),
    )
