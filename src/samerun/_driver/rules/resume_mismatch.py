"""A resumed run does not go on as the unbroken run does.

Why it matters: a long job is restarted many times, and each restart then repeats data or noise, or loses what the
schedule and the optimizer had reached. It is checked with `--resume-at STEP`.
Usual cause: a checkpoint with the weights but not the optimizer, the scheduler, a moving average, the loss scale, a
buffer outside the model, each rank's generators or the place in the epoch.
Not reported: batch-norm statistics of ranks other than 0, a copy that only rank 0 keeps, a spare copy that is refilled
before use, and logs. Samples or random numbers that differ from the unbroken run's but repeat nothing are only a note;
so is a copy that is neither used nor moved in the steps after the checkpoint, such as the best weights so far.
Blind spot: state in Python numbers or numpy arrays, and a tensor that differs from rank to rank on ranks other than 0.
"""

import dataclasses
import math
from collections.abc import Iterator

from samerun._core.findings import Finding, Location, Severity
from samerun._core.record import schema
from samerun._driver.evidence.endings import first_failure, whereabouts
from samerun._driver.evidence.restarts import (
    Continuation,
    Lost,
    checkpoints,
    continuations,
    lost_state,
    new_loads,
    restored_step,
)
from samerun._driver.records.run import Restart, Run, Runs
from samerun._driver.records.stream import Stream
from samerun._driver.rules._kit import Outcomes, Unchecked, related, with_the_lost_epoch

ORDER = 80
PART = "state"


def applies(runs: Runs) -> bool:
    return runs.restart is not None


def check(runs: Runs) -> Outcomes:
    assert runs.restart is not None
    unbroken, resumed = runs.restart.unbroken, runs.restart.resumed
    if resumed is None:
        yield Unchecked(_no_checkpoint(runs.restart))
        return
    saves, loads = checkpoints(unbroken, "save"), new_loads(unbroken, resumed)
    restored = restored_step(unbroken, resumed)
    step = restored or max((event.step for _, event in saves), default=runs.restart.asked_step)
    saved_at = next((stream.location(event.site) for stream, event in saves if event.step == step), None)
    loaded_at = next((stream.location(event.site) for stream, event in loads), None)
    if resumed.notes("fault"):
        yield Unchecked(f"the resumed run could not be observed: {resumed.notes('fault')[0]}")
    elif not resumed.trained:
        yield _cannot_go_on(resumed, step, loaded_at or saved_at)
    elif restored is None and not loads:
        yield Unchecked(
            f"the script does not resume: started again after its checkpoint at step {step:,}, it loaded nothing. "
            "Give it the arguments that make it resume when a checkpoint is there"
        )
    else:
        lines = (saved_at, "the checkpoint is saved here"), (loaded_at, "and loaded here")
        for outcome in _compare(continuations(unbroken, resumed, step)):
            if isinstance(outcome, Finding):
                at = outcome.location or loaded_at
                message = f"resumed at step {step:,}, {outcome.message}"
                yield dataclasses.replace(outcome, message=message, location=at, related=related(*lines, besides=at))
            else:
                yield outcome


def _no_checkpoint(restart: Restart) -> str:
    steps, saved = restart.unbroken.first.status.steps, checkpoints(restart.unbroken, "save")
    if not saved:
        return f"the script wrote no checkpoint in {steps:,} steps, so there is nothing to resume from"
    before = max((event.step for _, event in saved if event.step < steps), default=None)
    return f"no training follows a checkpoint from step {restart.asked_step:,} on, in the {steps:,} steps that ran" + (
        f"; try --resume-at {before}" if before else ""
    )


def _finding(message: str, location: Location | None, label: str, fix: str, severity: Severity = "error") -> Finding:
    return Finding("resume-mismatch", message, fix, location, severity, label)


def _cannot_go_on(resumed: Run, step: int, location: Location | None) -> Finding | Unchecked:
    failed = first_failure(resumed)
    if failed is None and not resumed.hung and not resumed.streams:
        return Unchecked(f"started again after its checkpoint at step {step:,}, the script ended before any training")
    how = f"rank {failed.rank} {whereabouts(failed)}" if failed else "it ends without a step"
    return _finding(
        f"started again after its checkpoint at step {step:,}, the script cannot go on: {how}",
        (failed and failed.location(failed.end.site if failed.end else failed.status.site)) or location,
        "the resumed run gets no further",
        "load what was saved, under the names that it was saved with, on every rank",
    )


def _compare(ranks: list[Continuation]) -> Outcomes:
    """One finding for each kind of state, from the rank where it is worst."""
    yield from _state(ranks)
    for part in (_weights, _optimizer, _schedule, _data, _generators):
        outcomes = [outcome for rank in ranks for outcome in part(rank)]
        if part is _generators:
            outcomes += _shared_generators(ranks)
        errors = [outcome for outcome in outcomes if isinstance(outcome, Finding) and outcome.severity == "error"]
        yield from (errors or outcomes)[:1]


def _optimizer_at(rank: Continuation, moment: schema.Moment) -> Location | None:
    optimizer = rank.unbroken.optimizers.get(moment.optimizer)
    return rank.unbroken.location(optimizer.site, optimizer.step_site) if optimizer else None


def _weights(rank: Continuation) -> Outcomes:
    if any(theirs.weights != own.weights for theirs, own in rank.firsts):
        yield _finding(
            f"the weights on rank {rank.resumed.rank} are not those that were saved",
            rank.resumed.location(*(model.load_site for model in rank.resumed.models.values())),
            "does not bring the weights back",
            "save the model's `state_dict()` in full precision, and load it strictly, into the same wrapping",
        )


# For each kind of tensor: what it is called, and the fix.
_LOST = {
    "scale": (
        "the loss scale",
        "save `scaler.state_dict()` too, and pass it to `scaler.load_state_dict` on every rank",
    ),
    "weight": (
        "a weight that no optimizer holds, as in a teacher or a moving average",
        "save this module's `state_dict()` too, and load it after the module is built",
    ),
    "buffer": (
        "a buffer",
        "save and load this module's `state_dict()` too, and do not register the buffer with `persistent=False`",
    ),
    "copy": (
        "a copy or moving average of the weights",
        "save these tensors too, and put them back after they are made",
    ),
    "loose": ("a tensor that goes into the loss", "save this tensor too, and put it back on every rank"),
}


def _state(ranks: list[Continuation]) -> Outcomes:
    """One finding for each holder. Its weights say more than its buffers do, and a scale more than its counter."""
    by_holder: dict[str, list[Lost]] = {}
    for lost in lost_state(ranks):
        by_holder.setdefault(lost.holder, []).append(lost)
    for group in by_holder.values():
        lost = min(group, key=lambda one: (not one.matters, list(_LOST).index(one.theirs.kind)))
        theirs, own = lost.theirs, lost.own
        what, fix = _LOST[theirs.kind]
        has_values = theirs.values and own.values and theirs.values != own.values
        how = f"is {own.values}, against {theirs.values} unbroken" if has_values else "is not what it was"
        more = len({one.theirs.name for one in group}) - 1
        yield _finding(
            f"the restart loses {what}: `{theirs.name.partition('/')[2]}` on rank {lost.rank.resumed.rank} {how}"
            + (f" ({more:,} more beside it)" if more else ""),
            lost.rank.unbroken.location(theirs.site),
            "is not brought back at a restart",
            fix,
            "error" if lost.matters else "note",
        )


def _optimizer(rank: Continuation) -> Outcomes:
    for theirs, own in rank.firsts:
        if theirs.state != own.state:
            how = "starts again" if own.state is None else "is not what it was"
            yield _finding(
                f"the optimizer's state {how} on rank {rank.resumed.rank}",
                _optimizer_at(rank, theirs),
                "loses its momentum at a restart",
                "save `optimizer.state_dict()`, and pass it to `optimizer.load_state_dict` on every rank",
            )


def _schedule(rank: Continuation) -> Outcomes:
    for theirs, own in rank.pairs:
        scheduler = rank.unbroken.scheduler_of(theirs.optimizer)
        now, later = _first_gap(theirs.rates, own.rates), _first_gap(theirs.forecast, own.forecast)
        if gap := now or later:
            when = f"at step {theirs.step + 1:,}" if now else f"{gap[0] + 1:,} scheduler steps later"
            yield _finding(
                f"the schedule does not go on: the rate {when} is {gap[2]:.6g}, against {gap[1]:.6g} unbroken",
                rank.unbroken.location(scheduler.site) if scheduler else _optimizer_at(rank, theirs),
                "is elsewhere after a restart",
                "save `scheduler.state_dict()` after `scheduler.step()`, and load it once the scheduler is built"
                if scheduler
                else "save the step that the rate is worked out from, and go on counting from it",
            )
            return
    theirs, own = rank.pairs[0]
    if theirs.ticks != own.ticks and len(set(theirs.forecast)) < 2:
        yield Unchecked("the scheduler's count is not restored, and it was not seen whether that changes a later rate")


def _first_gap(theirs: list[float], own: list[float]) -> tuple[int, float, float] | None:
    pairs = enumerate(zip(theirs, own, strict=False))
    return next(((n, a, b) for n, (a, b) in pairs if not math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12)), None)


def _data(rank: Continuation) -> Outcomes:
    differing = [(theirs, own) for theirs, own in rank.pairs if own.data is not None and own.data != theirs.data]
    seen = {moment.data: moment.step for moment in rank.earlier}
    repeats = [(theirs, own) for theirs, own in differing if own.data in seen]
    fix = "save the epoch and the batches done in it; call `set_epoch` with that epoch, and skip those batches"
    # Tiny batches from a small data set come round again by chance, but not one after another.
    runs_on = {seen[own.data] - theirs.step for theirs, own in repeats}
    if repeats and (len(runs_on) < len(repeats) or len(rank.pairs) == 1):
        theirs, own = repeats[0]
        message = f"the data repeats: step {theirs.step + 1:,} gets the batch of step {seen[own.data] + 1:,} again"
        finding = _finding(message, rank.resumed.location(own.site), "goes back over its batches", fix)
        yield with_the_lost_epoch(finding, rank.resumed)
    elif differing:
        at = rank.resumed.location(differing[0][1].site)
        finding = _finding("the batches are not those of the unbroken run", at, "goes on elsewhere", fix, "note")
        yield with_the_lost_epoch(finding, rank.resumed)


_GENERATOR_FIX = (
    "save each rank's own `torch.get_rng_state()` (and those of CUDA, numpy and `random`), and restore it last; "
    "or seed from the step and the rank"
)


def _states(stream: Stream, moment: schema.Moment) -> dict[object, int]:
    return {stream.place(site, 4): state for site, state, _ in moment.draws}


def _differing_draws(rank: Continuation) -> Iterator[tuple[object, int, Location | None]]:
    theirs, own = rank.pairs[0]
    expected = _states(rank.unbroken, theirs)
    for site, state, seeded_at in own.draws:
        if expected.get(place := rank.resumed.place(site, 4), state) != state:
            yield place, state, rank.resumed.location(seeded_at, site)


def _generators(rank: Continuation) -> Outcomes:
    for place, state, location in _differing_draws(rank):
        if first := next((m for m in rank.earlier if _states(rank.unbroken, m).get(place) == state), None):
            message = f"a generator starts again: it gives the random numbers of step {first.step + 1:,} once more"
            yield _finding(message, location, "puts the generator back to its start", _GENERATOR_FIX)
        else:
            message = "the random numbers are not those of the unbroken run"
            yield _finding(message, location, "is elsewhere after a restart", _GENERATOR_FIX, "note")


def _shared_generators(ranks: list[Continuation]) -> Outcomes:
    for rank in ranks[1:]:
        lead = _states(ranks[0].resumed, ranks[0].pairs[0][1])
        before = [_states(one.unbroken, one.pairs[0][0]) for one in (ranks[0], rank)]
        for place, state, location in _differing_draws(rank):
            if lead.get(place) == state and before[0].get(place) != before[1][place]:
                message = f"ranks {ranks[0].resumed.rank} and {rank.resumed.rank} draw the same random numbers"
                yield _finding(message, location, "no longer differs from rank to rank", _GENERATOR_FIX)
