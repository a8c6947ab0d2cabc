"""Replays on to where the loss changes, since the first steps prove nothing of a term that they do not have."""

import dataclasses
from collections.abc import Callable, Iterator

from samerun.evidence.gradients import constant_scale, measured
from samerun.evidence.schedules import courses
from samerun.record import schema
from samerun.record.replayed import Replay
from samerun.record.run import Run, Runs
from samerun.replay.plan import Plan, Unproven, disk_for, make_plan

_MOST_STEPS = 400
_MOST_DISK = 2**30


def extend(first: Replay, runs: Runs, run: Callable[[Plan], Replay]) -> Replay:
    """`first` found the first steps equal."""
    reference, candidate = runs.reference, runs.candidate
    assert reference is not None
    events = (event for side in (reference, candidate) for event in side.first.all(schema.NewGraph))
    changes = sorted(event.step for event in events if event.step >= len(first.steps))
    within = [step for step in changes if step < _MOST_STEPS and disk_for(reference, step + 2) <= _MOST_DISK]
    if not within or reference.device != candidate.device:
        return _uncovered(first, changes, "")
    try:
        plan = _plan(reference, candidate, within[0], within[-1] + 2)
    except Unproven as obstacle:
        return _uncovered(first, changes, f" ({obstacle})")
    try:
        later = run(plan)
    except Unproven as obstacle:
        reason = f"the first steps agree, but the loss changes at step {within[0] + 1:,}, and from there on {obstacle}"
        return Replay("unproven", reason, extra=first.extra)
    if (step := later.first_difference) is None:
        proved = dataclasses.replace(first, steps=first.steps + later.steps, neutralised=later.neutralised)
        return _uncovered(proved, [step for step in changes if step >= plan.steps], "")
    if later.moved_by_redealing or constant_scale(later):
        return dataclasses.replace(later, extra=first.extra)
    # Over many steps, a script's own state may part by right, as a factor that is drawn once an epoch does.
    reason = f"the first steps agree, but {measured(step)}, and no cause was found"
    return Replay("unproven", f"{reason}; --replay-steps {step.index + 2} shows where", extra=first.extra)


def _plan(reference: Run, candidate: Run, since: int, steps: int) -> Plan:
    sides = (reference.first, candidate.first)
    starts = [
        {side.passes[b.source].step for b in side.training if b.source is not None and b.step < steps} for side in sides
    ]
    if starts[0] != starts[1]:
        raise Unproven("the sides' epochs do not begin at the same steps")
    plan = make_plan(reference, candidate, steps, in_all=True)
    if plan.repetition != 1:
        raise Unproven("a step before it has another number of samples than on the reference")
    ignored = frozenset({*range(since), *_short_steps(reference), *_short_steps(candidate)})
    if ignored.issuperset(range(plan.steps)):
        raise Unproven("that is an epoch's last and smaller batch")
    return dataclasses.replace(plan, ignored=ignored)


def _short_steps(run: Run) -> Iterator[int]:
    """Scripts rarely weigh an epoch's last and smaller batch exactly, and "same" does not say that they do."""
    for course in courses(run):
        real = [step for step in course.steps if step.batch]
        for before, step, after in zip(real, real[1:], real[2:] + real[:1], strict=False):
            if step.batch < min(before.batch, after.batch):
                yield step.index


def _uncovered(replay: Replay, changes: list[int], why: str) -> Replay:
    if not changes:
        return replay
    text = f"From step {changes[0] + 1:,} on, the loss is computed in a way that the replay did not reach{why}."
    return dataclasses.replace(replay, notice=text if why else f"{text} `--replay-steps {changes[0] + 2}` covers it.")
