"""Turns records, and what the replay measured, into a result."""

import time
from collections.abc import Sequence
from typing import Any

from samerun._core.findings import Check, Result, Side
from samerun._driver import rules
from samerun._driver.checking.coverage import coverage
from samerun._driver.checking.libraries import with_libraries_named
from samerun._driver.evidence import hooks, setups, simulation, skims
from samerun._driver.evidence.axes import columns
from samerun._driver.evidence.endings import whereabouts
from samerun._driver.evidence.gradients import layers, measured
from samerun._driver.records import attempts
from samerun._driver.records.replayed import Gap, Replay, relative
from samerun._driver.records.run import Run, Runs
from samerun._driver.rules._kit import named
from samerun._driver.text import count

_NAMED_RANKS = 8
BOTH_ALONE = "Both sides ran as one process on the CPU. If the candidate should have more, check its launcher."


def conclude(runs: Runs, commands: Sequence[str] = (), notices: Sequence[str] = ()) -> Result:
    """`commands` are the reference's and the candidate's, where they are known better than the records know them."""
    findings, checks = rules.judge(runs)
    sides = {"reference": runs.reference, "candidate": runs.candidate}
    gaps = [gap for name, run in sides.items() if run for gap in _gaps(name, run)]
    checks += [Check("record", "skipped", gap, blocks_proof=True) for gap in gaps]
    notes = [note for run in sides.values() if run for note in run.notes() if note not in _unshown(run)]
    notes += [
        f"{check.reason[0].upper()}{check.reason[1:]}."
        for check in checks
        if check.name in ("low-precision", "compile-mismatch") and check.status == "skipped" and not check.blocks_proof
    ]
    notes += [_attempts(name, run) for name, run in sides.items() if run and run.attempts > 1]
    notes += hooks.notices(sides.values())
    layouts = {(run.device, run.world, len(run.streams)) for run in sides.values() if run}
    differences = setups.differences(runs.reference, runs.candidate)
    compares_versions = any(one.kind in ("commit", "python", "package") for one in differences)
    if runs.reference and layouts == {("cpu", 1, 1)} and not compares_versions:
        notes.append(BOTH_ALONE)
    return Result(
        findings=with_libraries_named(findings, runs, commands),
        checks=(_replay_check(runs.replay), *checks),
        reference=_side(runs.reference, commands[:1], runs.candidate) if runs.reference else None,
        candidate=_side(runs.candidate, commands[1:], runs.reference or runs.candidate),
        notices=tuple(dict.fromkeys([*notices, *simulation.notices(sides), *skims.notices(sides), *notes])),
        proof=_proof(runs.replay),
        coverage=coverage(runs.replay, findings, checks, hooks.gaps(sides.values())),
        first_steps=tuple(runs.replay.first_steps if runs.replay else ()),
        setup_differences=differences,
    )


def _attempts(name: str, run: Run) -> str:
    began = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(min(max(attempts.began(run.streams), 0), 2**32)))
    which = "A later one went on with its training" if run.continued_by else "It is the last that trained"
    return f"The {name}'s folder holds {run.attempts} attempts. Only the one that began at {began} is judged. {which}."


def _unshown(run: Run) -> list[str]:
    return run.notes("fault") + run.notes("unmoved")


def _side(run: Run, command: Sequence[str], other: Run) -> Side:
    widths = columns(run.first, other.first)
    samples = sum(widths[0] * s.status.backwards if widths else s.status.samples for s in run.replicas)
    endings = {stream.end.how if stream.end else "cut off" for stream in run.streams}
    ending: Any = "hung" if run.hung else next(e for e in ("crashed", "stopped", "cut off", "finished") if e in endings)
    return Side(
        command=command[0] if command else run.first.process.command,
        processes=max(run.world, len(run.streams)),
        steps=run.first.status.steps,
        samples=samples * run.width // len(run.replicas),
        device=run.device,
        ending="finished" if run.skimmed_to_end else ending,
    )


def _gaps(name: str, run: Run) -> list[str]:
    gaps = [f"on the {name}, {fault}" for fault in run.notes("fault")]
    if not run.simulated and (missing := run.missing_ranks):
        shown = ", ".join(map(str, missing[:_NAMED_RANKS])) + (", ..." if len(missing) > _NAMED_RANKS else "")
        gaps.append(f"the {name} has no file for rank{'s' * (len(missing) > 1)} {shown} of {run.world}")
    stopped = any(stream.end and stream.end.how == "stopped" for stream in run.streams)
    # It is no gap that an attempt was cut short, if another saw the job to its end.
    recovered = run.continued_by and all(stream.finished for stream in run.continued_by)
    for stream in [] if stopped or recovered else run.streams[:1024]:
        if stream.end is None and not run.hung:
            gaps.append(f"the {name}'s record was cut off: rank {stream.rank} {whereabouts(stream)}")
        elif stream.end is not None and stream.end.how == "crashed" and not stream.end.communicating:
            gaps.append(f"the {name} failed: rank {stream.rank} {whereabouts(stream)}")
    return gaps[:_NAMED_RANKS]


def _replay_check(replay: Replay | None) -> Check:
    if replay is None:
        return Check("replay", "skipped", "records alone cannot prove a step; `samerun check` replays it")
    if replay.status == "unproven":
        return Check("replay", "skipped", replay.reason)
    if step := replay.first_difference:
        return Check("replay", "failed", measured(step))
    proof = _proof(replay) or {}
    covered = (
        f"{proof['steps']} steps agree in gradients and updates over {proof['parameters']} tensors: largest error "
        f"{proof['error']:.1e} against a tolerance of {proof['tolerance']:.1e}. "
        f"Neutralised: {', '.join(replay.neutralised)}"
    )
    if replay.repetition != 1:
        reason = f"the global batches differ, so the runs cannot be the same; on equal samples, {covered}"
        return Check("replay", "skipped", reason)
    return Check("replay", "passed", covered)


def _proof(replay: Replay | None) -> dict[str, Any] | None:
    if replay is None or replay.status != "equal":
        return None
    worst = max(replay.steps, key=lambda step: (not step.excused, relative(step.gradients)))
    return {
        "steps": len(replay.steps),
        "parameters": len({tensor.name for step in replay.steps for tensor in step.gradients}),
        "error": relative(worst.gradients),
        "floor": relative(worst.gradients, "floor"),
        "tolerance": relative(worst.gradients, "tolerance"),
        "neutralised": replay.neutralised,
        "layers": layers(worst.gradients),
    }


def without_training(reference: Run, candidate: Run, commands: Sequence[str]) -> Result:
    """The candidate ran to its end, and its weights never changed."""
    theirs, backwards = reference.first, max((s.status.backwards for s in candidate.all_streams), default=0)
    made = f"no step, in {count(backwards, 'backward pass', 'backward passes')}" if backwards else "no step"
    stepped_at = theirs.location(*(optimizer.step_site for optimizer in theirs.optimizers.values()))
    gap = Gap("length", "training takes", made, count(theirs.status.steps, "step"), 0, stepped_at)
    fix = "make the candidate reach this step; it may skip its training, or resume from a finished run"
    finding = named("length-mismatch", gap, "only the reference gets here", fix)
    reason = "the candidate does not train"
    return Result(
        findings=(finding,),
        checks=(Check("replay", "skipped", reason), Check(finding.code, "failed", finding.message)),
        reference=_side(reference, commands[:1], reference),
        candidate=Side(commands[1], candidate.world, 0, 0, "", "finished"),
        coverage=coverage(Replay("unproven", reason), [finding], [], {}),
        setup_differences=setups.differences(reference, candidate),
    )
