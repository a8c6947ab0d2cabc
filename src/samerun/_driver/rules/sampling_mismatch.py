"""The candidate's sampler chooses or orders its samples in another way.

Why it matters: weights, a subset or an order that is fixed on purpose, as in a curriculum, change what is learnt.
Usual cause: a `DistributedSampler` in place of the reference's own sampler; it shuffles by default, and knows no
weights.
Not reported: another shuffle. A shuffle where the reference has none is only a note under Lightning, which adds it by
itself.
"""

import dataclasses

from samerun._core.findings import Finding
from samerun._driver.evidence.epochs import Share, paired_loaders
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Runs
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import NEEDS_REFERENCE, Outcomes, named, step_at

ORDER = 24
PART = "data"
TOPICS = ("sampling",)
NEEDS = (_needs.REPLAYED_PART,)


def check(runs: Runs) -> Outcomes:
    if runs.reference is None:
        yield NEEDS_REFERENCE
        return
    for epochs, references in paired_loaders(runs.candidate, runs.reference):
        own, theirs = epochs[0].first, references[0].first if references else None
        if theirs is None or own.source is None or theirs.source is None or len(theirs.batches) < 2:
            continue
        if own.source.replacement != theirs.source.replacement and own.source.shuffles and theirs.source.shuffles:
            states = ("with replacement", "without")[:: 1 if own.source.replacement else -1]
            yield name(runs, Gap("sampling", "samples are drawn", states[0], states[1], at=own.built_at))
        elif _is_in_order(theirs) and own.source.shuffles and own.batches[0].indices and not _is_in_order(own):
            finding = name(runs, Gap("sampling", "the samples come", "shuffled", "in their own order", at=own.built_at))
            is_added = "lightning" in runs.candidate.frameworks and runs.candidate.world != runs.reference.world
            yield dataclasses.replace(finding, severity="note" if is_added else "warning")


def _is_in_order(share: Share) -> bool:
    indices = [index for batch in share.batches for index in batch.indices or ()]
    return len(indices) > 8 and indices == sorted(indices)


def name(runs: Runs, gap: Gap) -> Finding:
    fix = "choose the samples as the reference does, and only then divide them among the ranks"
    return named("sampling-mismatch", gap, "chooses otherwise", fix, step_at(runs))
