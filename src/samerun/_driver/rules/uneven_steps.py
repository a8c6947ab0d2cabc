"""Ranks run different numbers of steps or collectives, and the job hangs or drops work.

Why it matters: a rank that runs out of batches leaves the others waiting for its gradients.
Usual cause: files or streams of unequal length for each rank, a batch that one rank skips, or a collective inside
`if rank == 0`.
Not reported: uneven inputs under `Join`; a rank that fails with an error of its own; a hang after the last step.
"""

from samerun._core.findings import Finding, Location
from samerun._core.record.schema import LEAVING
from samerun._driver.evidence.endings import has_queued_in_vain, whereabouts
from samerun._driver.evidence.epochs import shares_by_loader
from samerun._driver.records.run import Run, Runs
from samerun._driver.records.stream import Stream
from samerun._driver.rules import _needs
from samerun._driver.rules._kit import Outcomes, Unchecked, advice, related

ORDER = 5
PART = "length"
NEEDS = (_needs.SEVERAL_RANKS,)
EXPLAINS = (
    "length-mismatch",
    "evaluation-mismatch",
    "missing-samples",
    "replica-drift",
    "unsynced-gradients",
    "schedule-pace",
    "partial-evaluation",
)


def check(runs: Runs) -> Outcomes:
    run = runs.candidate
    ranks = run.replicas
    if len(ranks) < 2 or run.first.parallel("join"):
        return
    if any(stream.end and stream.end.how == "stopped" for stream in ranks) and not run.hung:
        yield from _planned(run)
        if run.skimmed_to_end and len({stream.status.steps for stream in ranks}) > 1:
            yield Unchecked("the ranks took different numbers of steps while they were skimmed (see --max-samples)")
    elif all(_is_blameless(stream, run) for stream in ranks) and not run.missing_ranks:
        yield from _happened(run)
    else:
        yield Unchecked("a rank failed, or its record was cut off")


def _waits(stream: Stream, run: Run) -> bool:
    return bool(stream.status.inside) or has_queued_in_vain(stream, run)


def _is_blameless(stream: Stream, run: Run) -> bool:
    if stream.end is None:
        return _waits(stream, run)
    return stream.end.how != "crashed" or stream.end.communicating


def _happened(run: Run) -> Outcomes:
    ranks = run.replicas
    behind, ahead = min(ranks, key=_progress), max(ranks, key=_progress)
    # One that is leaving its group has nothing left to do, like one that has finished.
    waits = {(stream.status.inside.removeprefix(LEAVING), stream.status.collectives) for stream in ranks}
    if run.finished and behind.status.steps == ahead.status.steps:
        return
    # A rank that was killed inside a collective, with the others waiting in the same one, is no such case.
    if _progress(behind)[:2] == _progress(ahead)[:2] and len(waits) == 1:
        if not run.finished:
            yield Unchecked("the run ended early, with all ranks at the same place")
        return
    steps_differ = _progress(behind)[:2] != _progress(ahead)[:2]
    skipped = behind.status.batches >= ahead.status.batches
    location = _loop(ahead) if steps_differ and not skipped else ahead.location(ahead.status.site)
    if _waits(behind, run) and _epochs(ahead) > _epochs(behind):
        # Both came to the epoch's end together, and only one went on.
        behind, ahead, steps_differ = ahead, behind, False
        location = ahead.location(ahead.status.site)
    shown = sorted({behind, ahead, *ranks[:4]}, key=lambda stream: stream.rank)
    yield Finding(
        "uneven-steps",
        f"rank {behind.rank} runs fewer {'steps' if steps_differ else 'collectives'} than rank {ahead.rank}, "
        f"so {'the last steps use only some ranks' if run.finished else 'the job cannot go on'}",
        location=location,
        label="runs longer on some ranks" if steps_differ and not skipped else "not every rank gets here",
        evidence={f"rank {stream.rank}": whereabouts(stream) for stream in shown},
        related=related(
            *((s.location(s.status.site), f"rank {s.rank} waits here") for s in shown if s.status.inside),
            *(
                (s.location(s.status.site), f"rank {s.rank} waits for what it began here")
                for s in shown
                if has_queued_in_vain(s, run)
            ),
            besides=location,
        ),
        fix=_fix(run) if steps_differ and not skipped else "make every rank reach each backward pass and collective",
    )


def _planned(run: Run) -> Outcomes:
    firsts = [loaders[0][0] for stream in run.replicas if (loaders := shares_by_loader(stream))]
    lengths = [share.source.batches for share in firsts if share.source and share.source.batches]
    if len(lengths) < len(run.replicas):
        if not all(share.complete for share in firsts):
            yield Unchecked("no epoch ended in the part that was observed, and the loader has no length")
    elif len(set(lengths)) > 1 and not any(share.complete for share in firsts):
        yield Finding(
            "uneven-steps",
            f"ranks have between {min(lengths):,} and {max(lengths):,} batches in an epoch, so the job will hang there",
            severity="warning",
            location=firsts[0].iterated_at,
            label="runs longer on some ranks",
            fix=_fix(run),
        )


def _progress(stream: Stream) -> tuple[int, int, int]:
    status = stream.status
    return status.steps, status.backwards + (status.inside == "backward"), status.collectives


def _epochs(stream: Stream) -> int:
    return sum(map(len, shares_by_loader(stream)))


def _loop(stream: Stream) -> Location | None:
    loaders = shares_by_loader(stream)
    return loaders[0][-1].iterated_at if loaders else stream.location(stream.status.site)


def _fix(run: Run) -> str:
    return advice(
        run,
        "give every rank the same number of batches (shard samples, not files, or stop at the smallest count), "
        "or put the loop in `with model.join():`",
        accelerate="give every rank the same number of batches, or put the loop in `with model.join():`, on the "
        "prepared model",
        lightning="give every rank the same number of batches, or set `limit_train_batches` to the smallest count",
    )
