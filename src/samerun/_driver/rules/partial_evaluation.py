"""A reported metric covers one rank's shard, or counts padded samples twice.

Why it matters: the number that picks checkpoints, and that is compared with the reference's, is not the same number.
Usual cause: a sharded evaluation loader with no reduction after it, or `gather` where `gather_for_metrics` is needed;
one number of several left out of the reduction; a mean of the ranks' results, for a metric that is no mean.
Not reported: one rank, or every rank, evaluating the whole set; padding that is cut off before the metric; under
`check`, results that the ranks hand over in a file each.
Blind spot: without the replay, as in `samerun report`, any reduction between the evaluation and the next training step
is taken to be the metric's, so the evaluation stays unverified there.
"""

import dataclasses

from samerun._core.findings import Finding, Location
from samerun._core.record import schema
from samerun._driver.evidence.epochs import Share, contents, shares_by_loader
from samerun._driver.evidence.schedules import seen_to_end
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Run, Runs
from samerun._driver.records.stream import Stream
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, Unchecked, advice, named, related

ORDER = 50
EXPLAINS = ("evaluation-mismatch",)
TOPICS = ("shard",)
PART = "evaluation"
NEEDS = (
    _needs.SEVERAL_RANKS,
    _needs.EVALUATION,
)


def check(runs: Runs) -> Outcomes:
    """The records can show that results are never combined. Only the reported numbers show that they are."""
    if runs.candidate.width < 2 or (runs.replay and runs.replay.reports_agree):
        return
    gap = next(iter(runs.replay.about("shard", "reported")), None) if runs.replay else None
    for outcome in _in_the_records(runs):
        if isinstance(outcome, Unchecked):
            yield dataclasses.replace(outcome, replay_settles=True)
        else:
            measured = {"reported": f"{gap.what} {gap.own} here, and {gap.theirs} on the reference"} if gap else {}
            yield dataclasses.replace(outcome, evidence={**measured, **outcome.evidence})


def name(runs: Runs, gap: Gap) -> Finding:
    fix = advice(
        runs.candidate,
        "`dist.all_reduce` the sums and counts behind every reported number, without padded samples, and only then "
        "divide; or let one rank evaluate the whole set",
        accelerate="collect predictions and labels with `accelerator.gather_for_metrics`, and work it out from those",
        lightning="log a torchmetrics object that syncs its state: `sync_dist=True` only averages the ranks' results",
    )
    if not runs.candidate.first.all(schema.Logged):
        gap = dataclasses.replace(gap, at=gap.also or gap.at, also=gap.at)
    return named("partial-evaluation", gap, "each rank evaluates its own shard", fix, also="reported here")


def _in_the_records(runs: Runs) -> Outcomes:
    run = runs.candidate
    begun = [shares for shares in shares_by_loader(run.first, False) if not _is_part_of_a_step(shares)]
    loaders = [[share for share in shares if _is_whole(share)] for shares in begun]
    if any(not whole and _outgrew_the_record(shares[0]) for whole, shares in zip(loaders, begun, strict=True)):
        yield Unchecked("a sharded evaluation has more samples than a record keeps")
    if not any(loaders) and (loaders or not seen_to_end(runs)) and not run.finished:
        yield Unchecked("no evaluation ended in the part that was observed (see --max-samples)")
    for shares in filter(None, loaders):
        whole = _whole_size(shares[0], runs)
        if whole is None or shares[0].size > 0.9 * whole:
            continue
        everyone = [_on_every_rank(share, run) for share in shares[:8]]
        if run.simulated and any(_reductions(share) for share in shares[:8]):
            yield Unchecked("the ranks' results are combined, but only all ranks can show whether padding counts")
        elif not any(_combines(ranks) for ranks in everyone):
            files = max(_files_read(share) for ranks in everyone for share in ranks)
            if not files:
                yield _unreduced(run, shares[0], whole)
            elif files < run.width or sum(share.size for share in everyone[0]) != whole:
                yield Unchecked("a rank reads new files after the evaluation, and it was not seen what they hold")
        elif len(everyone[0]) == run.width and (padding := sum(share.size for share in everyone[0]) - whole) > 0:
            yield from _padded(run, everyone[0], whole, padding)


def _is_part_of_a_step(shares: list[Share]) -> bool:
    """A frozen encoder or a teacher is called in one step after another, on rows of the training batch."""
    calls = [batch for share in shares if share.source is None for batch in share.batches]
    steps, sizes = {batch.step for batch in calls}, {batch.step: batch.size for batch in shares[0].stream.training}
    return any(step + 1 in steps for step in steps) and not any(b.size % sizes.get(b.step, 1) for b in calls)


def _is_whole(share: Share) -> bool:
    return share.source is None or share.complete


def _outgrew_the_record(share: Share) -> bool:
    recorded = sum(batch.size for batch in share.stream.all(schema.Samples) if not batch.training)
    whole = share.source.own_length if share.source else None
    return recorded >= schema.MOST_EVALUATED and not (whole and (share.planned or 0) > 0.9 * whole)


def _step(share: Share) -> int:
    return share.source.step if share.source else share.batches[0].step


def _place(share: Share) -> object:
    return share.stream.place(share.source.loader_site if share.source else share.batches[0].site)


def _like(share: Share, stream: Stream) -> list[Share]:
    others = [other for shares in shares_by_loader(stream, False) for other in shares if _is_whole(other)]
    return [other for other in others if _place(other) == _place(share)]


def _whole_size(share: Share, runs: Runs) -> int | None:
    """How many samples the evaluation is meant to cover."""
    own = {key for batch in share.batches for key in contents(batch)}
    for theirs in _like(share, runs.reference.first) if runs.reference and runs.reference.width == 1 else []:
        known = {key for batch in theirs.batches for key in contents(batch)}
        # Without a loader, calls in evaluation mode may be a teacher's, or an agent's, on each rank's own batch.
        held_out = own.isdisjoint(key for batch in share.stream.training for key in contents(batch))
        if len(own & known) > 0.9 * len(own) > 0 and (share.source or (held_out and _step(share) == _step(theirs) > 0)):
            return theirs.size
    return share.source.own_length if share.source and (share.source.batches or 0) > 0 and _is_sharded(share) else None


def _is_sharded(share: Share) -> bool:
    """A sampler that takes a part of the data on one process too is not a shard."""
    assert share.source is not None
    return (
        abs(share.size * share.stream.world - (share.source.own_length or 0))
        <= share.batches[0].size * share.stream.world
    )


def _on_every_rank(share: Share, run: Run) -> list[Share]:
    def twins(stream: Stream) -> list[Share]:
        return [other for other in _like(share, stream) if _step(other) == _step(share)]

    own = [other.batches for other in twins(share.stream)].index(share.batches)
    return [found[own] for stream in run.replicas if len(found := twins(stream)) > own]


def _reductions(share: Share) -> list[schema.Reduction]:
    return [event for event in share.stream.all(schema.Reduction) if event.step == _step(share)]


def _files_read(share: Share) -> int:
    return sum(event.count for event in share.stream.all(schema.FilesRead) if event.step == _step(share))


def _combines(ranks: list[Share]) -> bool:
    """Flags that all ranks agree on, such as whether to stop early, carry no metric."""
    events = [_reductions(share) for share in ranks]
    if all(_counts_training(event, share) for share, own in zip(ranks, events, strict=True) for event in own):
        return False
    if any(event.given is None or event.counts for own in events for event in own):
        return True
    return len({tuple(event.given for event in own) for own in events}) > 1 or (len(ranks) == 1 and bool(events[0]))


def _counts_training(event: schema.Reduction, share: Share) -> bool:
    """A meter of the training loss brings its count: the samples since the last evaluation, or in the epoch."""
    if not event.counts or {share.size, len(share.batches)} & set(event.counts):
        return False
    trained = [batch for batch in share.stream.training if batch.step < event.step]
    since = max((step for other in _like(share, share.stream) if (step := _step(other)) < event.step), default=0)
    lately = sum(batch.size for batch in trained if batch.step >= since)
    in_epoch = sum(batch.size for batch in trained if batch.source == trained[-1].source)
    return not {lately, in_epoch}.isdisjoint(event.counts)


def _logged_at(share: Share) -> Location | None:
    """Where a framework runs the loop, the user's only line in it."""
    site = share.stream.place(share.source.loader_site) if share.source else None
    own = [event for event in share.stream.all(schema.Logged) if share.stream.place(event.loader_site) == site]
    return share.stream.location(*(event.site for event in sorted(own, key=lambda event: event.is_combined)))


def _unreduced(run: Run, share: Share, whole: int) -> Finding:
    logged = _logged_at(share)
    return Finding(
        "partial-evaluation",
        f"the evaluation covers {share.size:,} of {whole:,} samples, since the ranks' results are never combined",
        location=logged or share.iterated_at,
        label="is of this rank's shard only" if logged else "reads this rank's shard only",
        evidence={"candidate": "no reduction or gather carries a result between this pass and the next step"},
        related=related((share.built_at, "sharded here"), besides=logged or share.iterated_at),
        fix=advice(
            run,
            "`dist.all_reduce` the sums and the count before dividing, or let one rank evaluate the whole set",
            accelerate="collect predictions and labels with `accelerator.gather_for_metrics`",
            lightning="pass `sync_dist=True` to `self.log`, or log a torchmetrics object",
        ),
    )


def _padded(run: Run, ranks: list[Share], whole: int, padding: int) -> Outcomes:
    first = ranks[0]
    uses = [use for share in ranks for use in share.stream.all(schema.RowUse) if use.step == _step(first)]
    counts = [{number for event in _reductions(share) for number in event.counts} for share in ranks]
    sizes = [share.size for share in ranks]
    trimmed = any(use.kept is not None and use.rows - use.kept == padding for use in uses)
    masked = any(
        size - cut in given for size, given in zip(sizes, counts, strict=True) for cut in range(1, padding + 1)
    )
    gathered = {whole + padding, sum(share.batches[-1].size for share in ranks)}
    summed = any(use.kept is None and use.rows in gathered for use in uses)
    counted = all(size in given for size, given in zip(sizes, counts, strict=True))
    if trimmed or (masked and not counted):
        return
    if not (summed or counted):
        yield Unchecked(
            f"the evaluation is padded with {padding:,} repeated samples, and it was not seen whether they count"
        )
        return
    location = _logged_at(first) or first.stream.location(_reductions(first)[-1].site) or first.iterated_at
    yield Finding(
        "partial-evaluation",
        f"the evaluation counts {whole + padding:,} samples where there are {whole:,}: its padding counts twice",
        severity="warning",
        location=location,
        label="includes the samples that pad the last batch",
        related=related((first.built_at, "padded so that all ranks get as many"), besides=location),
        fix=advice(
            run,
            "shard without padding, as with `sampler=range(rank, len(dataset), world_size)`, or cut what is "
            "gathered to `len(dataset)`",
            accelerate="use `accelerator.gather_for_metrics`, which drops the padding",
            lightning="evaluate on one device, or log a torchmetrics object and pass a sampler that does not pad, "
            "with `use_distributed_sampler=False`",
        ),
    )
