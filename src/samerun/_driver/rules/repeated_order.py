"""The candidate visits its samples in the same order in every epoch.

Why it matters: it keeps meeting the same batches, where shuffling was meant to vary them.
Usual cause: `DistributedSampler` shuffles by an epoch number that the script never advances, or advances on a sampler
that it has since replaced.
Not reported: a loader that does not shuffle on either side; an epoch of one batch.
"""

import itertools
from collections.abc import Hashable

from samerun._core.findings import Finding
from samerun._driver.evidence.epochs import Epoch, Share, contents, paired_loaders, small_ids
from samerun._driver.evidence.schedules import seen_to_end
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, Unchecked, related, side, with_the_lost_epoch
from samerun._driver.text import count

ORDER = 23
PART = "data"
NEEDS = (_needs.TWO_PASSES,)
_SHOWN_EPOCHS = 6
_FEWEST_IN_A_LATE_ORDER = 8


def check(runs: Runs) -> Outcomes:
    for epochs, references in paired_loaders(runs.candidate, runs.reference):
        own, theirs = _orders(epochs), _orders(references) if references else []
        source = epochs[0].first.source
        if len(own) < 2:
            if not (runs.candidate.finished or (source and len(epochs) < 2 and seen_to_end(runs))):
                yield Unchecked("it needs two epochs, and the observation ended within the first (see --max-samples)")
            continue
        reshuffled = references is not None and reshuffles(references)
        since = 0 if _all_alike(own) else _stuck_since(own, theirs) if len(own) == len(epochs) else None
        if since is None or (source and source.batches == 1) or not (reshuffled or (source and source.shuffles)):
            continue
        first, own, theirs = epochs[since].first, own[since:], theirs[since:]
        evidence: dict[str, object] = {}
        if runs.reference and theirs:
            trusted = f"a new order in each of {len(theirs)} epochs" if reshuffled else "has the same fault"
            evidence[side("reference", runs.reference)] = trusted
        evidence[side("candidate", runs.candidate)] = f"1 order in {count(len(own), 'epoch')}"
        evidence["orders"] = {
            "reference": small_ids(theirs[:_SHOWN_EPOCHS]),
            "candidate": small_ids(own[:_SHOWN_EPOCHS]),
        }
        finding = Finding(
            "repeated-order",
            f"every epoch {f'after the first {since} ' * bool(since)}visits the samples in the same order",
            location=first.iterated_at,
            label="starts with the same batch each time",
            evidence=evidence,
            related=related((first.built_at, "the loader is built here"), besides=first.iterated_at),
            fix=_fix(first),
        )
        yield with_the_lost_epoch(finding, first.stream)


def reshuffles(epochs: list[Epoch]) -> bool:
    orders = _orders(epochs)
    return len(orders) > 1 and not _all_alike(orders)


def _orders(epochs: list[Epoch]) -> list[list[Hashable]]:
    if epochs[0].first.source is None:
        return _orders_without_a_loader(epochs[0].first)
    orders: list[list[Hashable]] = [
        [key for batch in epoch.first.batches for key in batch.indices or contents(batch)] for epoch in epochs
    ]
    return [order for order in orders if len(order) > 3]


def _orders_without_a_loader(share: Share) -> list[list[Hashable]]:
    """An epoch is taken to end where a batch first consists mostly of samples that were seen before."""
    batches = [contents(batch) for batch in share.batches]
    seen: set[Hashable] = set()
    for length, batch in enumerate(batches):
        if batch and sum(key in seen for key in batch) > len(batch) / 3:
            starts = range(0, len(batches), length) if length > 1 else ()
            return [list(itertools.chain(*batches[start : start + length])) for start in starts]
        seen.update(batch)
    return []


def _stuck_since(own: list[list[Hashable]], theirs: list[list[Hashable]]) -> int | None:
    """The epoch from which only the candidate keeps one order, as where `set_epoch` goes to an earlier sampler."""
    since = len(own) - 1
    while since and len(set(own[since])) >= _FEWEST_IN_A_LATE_ORDER and _all_alike(own[since - 1 : since + 1]):
        since -= 1
    pairs = [list(pair) for pair in itertools.pairwise(theirs[since : len(own)])]
    return since if pairs and not any(map(_all_alike, pairs)) else None


def _all_alike(orders: list[list[Hashable]]) -> bool:
    return all(order[: len(orders[0])] == orders[0][: len(order)] for order in orders) and len(set(orders[0])) > 1


def _fix(share: Share) -> str:
    if share.source is None or share.source.iterable:
        return "put the epoch's number into the seed of the shuffle"
    if not share.source.shuffles:
        return "shuffle on this side too: `DistributedSampler(dataset, shuffle=True)`, with `set_epoch(epoch)`"
    if share.stream.location(share.source.sampler_site):
        return "call `sampler.set_epoch(epoch)` before this loop"
    return "do not seed the shuffle's generator again in each epoch, or put the epoch's number into the seed"
