"""How long the sides train. From the same weights they report the same numbers, so they must stop at the same step."""

from samerun._core.replay import Report
from samerun._driver.compare import NOT_TO_THE_END, Outcome
from samerun._driver.compare.trial import Trial
from samerun._driver.evidence import skims
from samerun._driver.evidence.axes import columns
from samerun._driver.evidence.epochs import training_loaders
from samerun._driver.pairing.paired_steps import have_ended, turn_of
from samerun._driver.records.replayed import Gap
from samerun._driver.records.run import Run
from samerun._driver.text import count


def _samples(run: Run) -> int:
    return sum(stream.status.samples for stream in run.replicas)


def _gap(run: Run, own: str, theirs: str, step: int) -> Gap:
    stream, loaders = run.first, training_loaders(run)
    loop = loaders[0][0].first.iterated_at if loaders else None
    stepped = stream.location(*(optimizer.step_site for optimizer in stream.optimizers.values()))
    return Gap("length", "training takes", own, theirs, step, loop or stepped)


def compare(trial: Trial) -> Outcome:
    plan, theirs, own = trial.plan, trial.lead[0], trial.candidate[0]
    runs = plan.reference, plan.candidate
    seen = [turn_of(run.first.status.steps, side) for run, side in zip(runs, plan.reach.unpaired, strict=True)]
    is_whole = have_ended(*runs)
    shorter = min(theirs, own, key=lambda report: report.turns)
    if not plan.reach.cut_short and theirs.turns == own.turns and theirs.ending == own.ending == "finished":
        return Outcome(f"from the same weights, both stop after {count(own.turns, 'step')}")
    if not plan.reach.cut_short and theirs.turns != own.turns and shorter.ending == "finished":
        lengths = _length(own, seen[1] * is_whole), _length(theirs, seen[0] * is_whole)
        return Outcome("both runs, from the same weights", [_gap(plan.candidate, *lengths, shorter.turns)])
    if not is_whole:
        return Outcome(doubt=NOT_TO_THE_END)
    if plan.reach.cut_short:
        return _by_samples(*runs)
    if seen[0] == seen[1]:
        return Outcome(f"both take {count(seen[0], 'step')}")
    if not all(run.skimmed for run in runs) or any(map(skims.may_have_left_early, runs)):
        return Outcome(doubt=f"they take {seen[1]:,} and {seen[0]:,} steps, which a metric may have decided")
    return Outcome("both runs", [_gap(plan.candidate, count(seen[1], "step"), count(seen[0], "step"), min(seen))])


def _length(report: Report, observed: int) -> str:
    if report.ending == "finished" or observed >= report.turns:
        return count(report.turns if report.ending == "finished" else observed, "step")
    return f"over {report.turns - 1:,} steps"


def _by_samples(reference: Run, candidate: Run) -> Outcome:
    loaders = training_loaders(candidate)
    allowed = sum(epoch.global_batch for epoch in loaders[0]) if loaders else 0
    totals = _samples(reference), _samples(candidate)
    if columns(reference.first, candidate.first) is None and abs(totals[0] - totals[1]) <= allowed:
        return Outcome(f"{totals[1]:,} samples against {totals[0]:,}, within a batch for each pass")
    return Outcome(doubt=f"the sides train on {totals[1]:,} and {totals[0]:,} samples, in steps that cannot be paired")
