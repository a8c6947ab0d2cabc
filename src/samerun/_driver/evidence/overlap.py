"""Whether ranks train on the same samples in one pass, beyond padding, chance and equal rows in the data."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from samerun._driver.evidence.epochs import Epoch, contents, small_ids

# Past this share of repeats on one rank, a window holds a second epoch, or a data set with many equal rows.
_REPEAT_SHARE = 0.02


@dataclass
class Overlap:
    epoch: Epoch
    seen: int
    distinct: int
    identical_batches: bool
    picture: dict[str, Any]


def fresh_prefix(keys: list[list[list[Hashable]]], most: int | None = None) -> tuple[int, int, int]:
    """Over the longest start in which no rank repeats itself much: samples, repeats within ranks, and across them."""
    own: list[set[Hashable]] = [set() for _ in keys]
    everyone: set[Hashable] = set()
    seen, found = 0, (0, 0, 0)
    for batches in zip(*keys, strict=False):
        for known, batch in zip(own, batches, strict=True):
            known.update(batch)
            everyone.update(batch)
            seen += len(batch)
        within = seen - sum(map(len, own))
        if within > _REPEAT_SHARE * seen + 1 or (most is not None and seen > most):
            break
        found = seen, within, seen - within - len(everyone)
    return found


def find_overlap(epoch: Epoch, reference: Epoch | None) -> Overlap | None:
    ranks = len(epoch.shares)
    keys = epoch.keys(reference)
    if ranks < 2 or not all(rank[0] for rank in keys) or not _indices_mean_samples(epoch, reference):
        return None
    flat = [list(itertools.chain(*rank)) for rank in keys]
    picture = {"ranks": [share.stream.rank for share in epoch.shares], "rows": small_ids(flat), "total": epoch.size}
    trusted = fresh_prefix(reference.keys()) if reference else None
    if _batches_are_identical(keys):
        seen = fresh_prefix(keys)[0] or sum(map(len, flat))
        return Overlap(epoch, seen, len({key for rank in flat for key in rank[: seen // ranks]}), True, picture)
    if trusted is None and epoch.first.source is None:
        return None
    # A sampler pads the last round with samples from the first.
    unpadded = [rank[:-1] or rank for rank in keys] if epoch.complete and epoch.first.source else keys
    ran_out = reference is not None and trusted is not None and trusted[0] == reference.size
    if reference is not None and not ran_out and _repeats_as_often(flat, reference):
        return None
    seen, within, across = fresh_prefix(unpadded, None if trusted is None or ran_out else trusted[0])
    by_chance = 3 * (ranks - 1) * within + 3 * (trusted[1] + trusted[2] if trusted else 0)
    source = epoch.first.source
    exact = epoch.is_indexed(reference) and not (source and source.replacement)
    if across < by_chance + (ranks if exact else max(ranks, 8) + 2 * _REPEAT_SHARE * seen):
        return None
    if epoch.complete and source is not None:
        return Overlap(epoch, epoch.size, len(set(itertools.chain(*flat))), False, picture)
    return Overlap(epoch, seen, seen - within - across, False, picture)


def _repeats_as_often(flat: list[list[Hashable]], reference: Epoch) -> bool:
    """A sampler that draws whole groups repeats too unevenly for its first batches to tell."""
    own, source = list(itertools.chain(*flat)), reference.first.source
    theirs = [key for batch in itertools.chain(*reference.keys()) for key in batch]
    # One that repeats only once it has been through the data draws without replacement.
    repeats_early = source is not None and len(set(theirs)) < 0.85 * min(len(theirs), source.own_length or 0)
    return repeats_early and len(own) == len(theirs) and len(set(own)) >= 0.8 * len(set(theirs))


def _batches_are_identical(keys: list[list[list[Hashable]]]) -> bool:
    lead = keys[0]
    repeated = sum(one == following for one, following in itertools.pairwise(lead))
    varied = len(set(itertools.chain(*lead))) > 1
    for other in keys[1:]:
        pairs = list(zip(lead, other, strict=False))
        equal = sum(one == two for one, two in pairs)
        # A batch that never changes, as in full-batch training, must at least hold many different samples.
        if varied and equal >= 0.9 * len(pairs) and (repeated < len(lead) / 2 or len(set(lead[0])) > 8):
            return True
    return False


def _indices_mean_samples(epoch: Epoch, reference: Epoch | None) -> bool:
    """A data set that draws each sample afresh ignores its index, so equal indices there are no repeats."""
    if not epoch.is_indexed(reference) or not epoch.first.augmented:
        return True
    known: dict[int, tuple[int, ...]] = {}
    agreements = []
    for share in epoch.shares:
        for batch in share.batches:
            for index, fields in zip(batch.indices or (), contents(batch), strict=False):
                if index in known:
                    agreements.append([one == two for one, two in zip(known[index], fields, strict=False)])
                known[index] = fields
    return not agreements or any(sum(column) >= 0.9 * len(agreements) for column in zip(*agreements, strict=False))
