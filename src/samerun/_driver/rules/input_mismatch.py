"""The same sample reaches the model as different numbers, across ranks or sides.

Why it matters: the replicas share weights but not the meaning of their inputs.
Usual cause: statistics, a vocabulary or a label map made from each rank's own shard, or from a set's order; another
normalisation, augmentation or collation.
Not reported: other draws of the same augmentation; other padding; differences of the size of rounding; parts of a
sample that are not used.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

from samerun._core.findings import Finding
from samerun._driver.evidence.draw_sites import noise_sites
from samerun._driver.evidence.epochs import Epoch, Share, contents, paired_loaders, training_loaders
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import NEEDS_REFERENCE, Outcomes, Unchecked, named

ORDER = 19
TOPICS = ("sample", "input")
PART = "data"
NEEDS = (_needs.REPLAYED_PART,)
EXPLAINS = (
    "evaluation-mismatch",
    "missing-samples",
)
_FEWEST_PAIRS = 16
_MESSAGE = "the same sample reaches the model as different numbers on the two sides"
_FIX = (
    "make statistics, vocabularies and label maps from the whole training set, in a sorted order, before the data is "
    "sharded"
)

Fields = tuple[int, ...]
Pairs = list[tuple[Fields, Fields]]


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
        return
    for outcome in _in_the_data(runs):
        yield _with_settings(runs, outcome) if isinstance(outcome, Finding) else outcome


def name(runs: Runs, gap: Gap) -> Finding:
    return _with_settings(runs, _of_gap(runs, gap))


def _with_settings(runs: Runs, finding: Finding) -> Finding:
    if not (runs.replay and (gaps := runs.replay.pipeline)):
        return finding
    listed = "; ".join(f"{gap.what} {gap.own} here, and {gap.theirs} on the reference" for gap in gaps)
    fix = f"give those settings the reference's values, or otherwise {finding.fix}"
    return dataclasses.replace(finding, evidence={"settings": listed, **finding.evidence}, fix=fix)


def _of_gap(runs: Runs, gap: Gap) -> Finding:
    if gap.topic == "sample":
        fix = f"read and transform a sample as the reference does; {_FIX}"
        return named("input-mismatch", gap, "makes other numbers of the same sample", fix)
    loaders = training_loaders(runs.candidate)
    loop = loaders[0][0].first.iterated_at if len(loaders) == 1 and loaders[0][0].first.source else None
    if gap.what.startswith("from the same samples") and loop:
        gap = dataclasses.replace(gap, at=loop, also=gap.at)
    fix = f"collate and transform a batch as the reference does; {_FIX}"
    return named("input-mismatch", gap, "its samples are collated or transformed differently", fix)


def _in_the_data(runs: Runs) -> Outcomes:
    drawn = _draws_in_steps(runs)
    for epochs, references in paired_loaders(runs.candidate, runs.reference):
        own = epochs[0]
        if references is None or own.first.augmented or references[0].first.augmented:
            continue
        theirs = references[0]
        if own.first.source is None and (drawn or _is_padded(own) or _is_padded(theirs)):
            continue
        finding = next(
            filter(None, (_compare(share, place, own, theirs) for place, share in enumerate(own.shares))), None
        )
        if finding:
            yield finding
        elif own.complete and theirs.complete and _share_nothing(own, theirs):
            reason = "the sides have no sample in common, so it is not known that they read the same data"
            yield Unchecked(reason, replay_settles=True)


def _draws_in_steps(runs: Runs) -> bool:
    return any(site.first.kind in ("noise", "choice") for site in noise_sites(runs.candidate.first).values())


def _is_padded(epoch: Epoch) -> bool:
    return len({tuple(batch.shape[1:]) for batch in epoch.first.batches}) > 1


def _samples(share: Share) -> Iterator[tuple[int | None, Fields]]:
    for batch in share.batches:
        indices: Iterable[int | None] = batch.indices or itertools.repeat(None)
        yield from zip(indices, contents(batch, coarse=True), strict=False)


def _share_nothing(own: Epoch, theirs: Epoch) -> bool:
    known = {fields for share in theirs.shares for _, fields in _samples(share)}
    seen = [fields for share in own.shares for _, fields in _samples(share)]
    same_kind = (own.first.source is None) == (theirs.first.source is None) and not own.first.batches[0].shape[1:]
    loose = own.first.source is None and theirs.first.source is None
    return (same_kind or (loose and _same_row_shape(own, theirs))) and bool(known and seen) and known.isdisjoint(seen)


def _same_row_shape(own: Epoch, theirs: Epoch) -> bool:
    return own.first.batches[0].shape[1:] == theirs.first.batches[0].shape[1:]


def _pairings(share: Share, place: int, own: Epoch, theirs: Epoch) -> Iterator[Pairs]:
    """Ways to tell which of the reference's samples each of a rank's is: by a field that is unique, or by index."""
    mine, known = list(_samples(share)), [sample for part in theirs.shares for sample in _samples(part)]
    if not mine or not known or len(mine[0][1]) != len(known[0][1]):
        return
    for column in range(len(mine[0][1])):
        variants: dict[int, set[Fields]] = collections.defaultdict(set)
        for _, fields in known:
            variants[fields[column]].add(fields)
        unique = {key: found.pop() for key, found in variants.items() if len(found) == 1}
        pairs = [(fields, unique[fields[column]]) for _, fields in mine if fields[column] in unique]
        # A single number, rounded, is shared by chance; most of a rank's samples must find their partner.
        if len(unique) >= 0.3 * len({fields for _, fields in known}) and len(pairs) >= 0.3 * len(mine):
            yield pairs
    by_index = {index: fields for index, fields in known if index is not None}
    ranks = len(own.shares)
    before = sum(other.source.length or 0 for other in own.shares[:place] if other.source)
    layouts: list[Callable[[int], int]] = [lambda i: i, lambda i: i * ranks + place, lambda i: before + i]
    for layout in layouts:
        yield [(fields, by_index[layout(i)]) for i, fields in mine if i is not None and layout(i) in by_index]


def _compare(share: Share, place: int, own: Epoch, theirs: Epoch) -> Finding | None:
    finding = None
    for pairs in _pairings(share, place, own, theirs):
        if len(pairs) < _FEWEST_PAIRS:
            continue
        columns = range(len(pairs[0][0]))
        agreement = [sum(one[column] == two[column] for one, two in pairs) / len(pairs) for column in columns]
        if min(agreement) > 0.6:
            return None
        identifying = [c for c in columns if agreement[c] == 1 and _is_informative([one[c] for one, _ in pairs])]
        if identifying and finding is None:
            worst = agreement.index(min(agreement))
            finding = Finding(
                "input-mismatch",
                _MESSAGE,
                location=share.built_at,
                label="its samples depend on the rank",
                evidence={
                    f"rank {share.stream.rank}": f"of {len(pairs):,} samples that match the reference's in part "
                    f"{identifying[0] + 1}, {1 - agreement[worst]:.0%} differ in part {worst + 1}"
                },
                fix=_FIX,
            )
    return finding


def _is_informative(values: list[int]) -> bool:
    """Agreement on a column that is nearly constant, or sorted into a few runs, could be chance."""
    changes = sum(one != two for one, two in itertools.pairwise(values))
    return changes >= _FEWEST_PAIRS / 2
