"""The whole replay: names a cause, neutralises it, and goes on until nothing else differs. Then judges every part."""

import contextlib
import dataclasses
import functools
import shutil
import statistics
from collections.abc import Callable, Sequence

from samerun._core.findings import FirstStep, Part
from samerun._core.record import schema
from samerun._driver.compare import (
    Outcome,
    data,
    evaluation,
    length,
    noise,
    optimizer,
    parameters,
    schedule,
    settings,
    state,
)
from samerun._driver.compare.localisation import location
from samerun._driver.compare.trial import Trial
from samerun._driver.evidence.epochs import contents
from samerun._driver.evidence.gradients import is_compensated
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pairing.plan import Plan, Unproven, make_plan
from samerun._driver.pairing.room import Room, room_for
from samerun._driver.records.replayed import Gap, Replay
from samerun._driver.records.run import Run, Runs
from samerun._driver.replay import constants
from samerun._driver.replay.compiled_steps import compare_compiled
from samerun._driver.replay.diagnosis import Diagnosis
from samerun._driver.replay.experiment import Experiment

_MOST_CAUSES = 4
_SHOWN_STEPS = 3
_PARTS: dict[str, Part] = {
    "sample": "data", "input": "data", "draw": "noise", "dropout": "noise", "model": "parameters", "loss": "step",
    "frozen": "schedule", "optimizer": "optimizer", "stale": "optimizer", "state": "state", "lost": "step",
}  # fmt: skip

FollowUp = Callable[[Experiment, Replay], None]


def replay(
    workspace: Workspace,
    reference: Setup,
    candidate: Setup,
    runs: Runs,
    explained: bool,
    follow_ups: Sequence[FollowUp],
) -> Replay:
    """With `explained`, the records already say why the gradients differ, so a difference is not traced."""
    assert runs.reference is not None
    try:
        # What a lower precision rounds away is measured on the weights themselves.
        room = room_for(runs.reference, shutil.disk_usage(workspace.folder).free, not workspace.settings.precision)
        plan = make_plan(runs.reference, runs.candidate, workspace.settings.replay_steps, room)
        _require_room(workspace, plan, room)
        return Peeling(Experiment(workspace, reference, candidate, plan, room), explained, follow_ups).run()
    except Unproven as obstacle:
        return Replay("unproven", str(obstacle))


def _require_room(workspace: Workspace, plan: Plan, room: Room) -> None:
    disk, free = room.needed(plan.turns), room.free
    if disk > 2**28:
        workspace.progress(f"the replay needs {disk / 1e9:.1f} GB of disk", None)
    if disk > free:
        raise Unproven(
            f"it needs {disk / 1e9:.1f} GB of disk and {free / 1e9:.1f} GB is free; give --scratch a larger one"
        )


class Peeling:
    def __init__(
        self,
        experiment: Experiment,
        explained: bool,
        follow_ups: Sequence[FollowUp],
        diagnosis: type[Diagnosis] = Diagnosis,
    ) -> None:
        self.experiment, self.explained, self.follow_ups, self._diagnosis = experiment, explained, follow_ups, diagnosis
        self.rounds: list[Replay] = []

    def run(self) -> Replay:
        experiment = self.experiment
        first = plain = trial = experiment.whole("both sides, step by step")
        while True:
            found = self._round(trial)
            try:
                traced = None if self.explained else experiment.confirmed(trial)
                diagnosis = self._diagnosis(experiment, found, trial, traced) if traced else None
                is_unpaired = traced and not trial.instructions.substitute and self._has_other_samples(traced)
                # Rows that the script computes, as in a rollout, may differ by a constant that can be named.
                remedy = diagnosis.by_targets() if diagnosis and is_unpaired else None
                if traced and is_unpaired and not remedy:
                    experiment.changes["substitute"] = True
                    # The script may not be able to take the reference's samples at all.
                    found.causes = data.other_shapes(traced)
                    trial = experiment.whole("with the reference's samples")
                    plain = trial if not self.rounds else plain
                    continue
                remedy = remedy or (diagnosis.run() if diagnosis else None)
                if remedy and remedy.plan and not remedy.is_a_cause:
                    experiment.plan = remedy.plan
                    trial = experiment.whole("with the same pairs of samples")
                    first, plain = (first, plain) if self.rounds else (trial, trial)
                    continue
                if traced and (reason := experiment.workspace.cut_short):
                    # It may have gone on without an experiment that would have told two causes apart.
                    found.causes = []
                    raise Unproven(reason)
            except Unproven as obstacle:
                found.status, found.reason, remedy = "unproven", str(obstacle), None
            found.status = found.status if any(step.differs for step in found.steps) else "equal"
            self._add(found)
            if remedy is None or len(self.rounds) == _MOST_CAUSES:
                break
            experiment.plan = remedy.plan or experiment.plan
            experiment.changes.update(remedy.changes)
            try:
                trial = experiment.whole("with that cause neutralised")
            except Unproven:
                break
        head = self.rounds[0]
        head.first_steps = _first_steps(first)
        head.pipeline, head.arithmetic = settings.of_the_pipeline(first), settings.of_the_arithmetic(first)
        self._judge(head, plain, trial)
        if head.status == "equal" and not head.gaps:
            head = self._weighting_on_both_sides(head) or head
        head.compiled = compare_compiled(experiment, first)
        return head

    def _add(self, found: Replay) -> None:
        if self.rounds:
            self.rounds[-1].behind = found
        else:
            for follow_up in self.follow_ups:
                follow_up(self.experiment, found)
        self.rounds.append(found)

    def _round(self, trial: Trial) -> Replay:
        neutralised = dict.fromkeys(item for report in (*trial.lead, *trial.candidate) for item in report.neutralised)
        return Replay("parted", "", trial.steps, ["sample order", *neutralised], trial.plan.repetition)

    @staticmethod
    def _has_other_samples(traced: Trial) -> bool:
        """With no loader, rows are only described where they are replaced."""
        return not traced.instructions.deals[0][0].loops or bool(data.unequal_samples(traced))

    def _judge(self, head: Replay, plain: Trial, last: Trial) -> None:
        """`plain` has the samples as they are dealt in earnest, and `last` all that could be neutralised."""
        experiment, final = self.experiment, self.rounds[-1]
        has_own_weights = last.uncopied_at_start or last.uncopied_later
        is_forward_equal = (
            final.status != "unproven"
            and not has_own_weights
            and not (final.first_difference and final.parting and final.parting.direction != "backward")
        )
        holdings = optimizer.holdings(plain)
        outcomes: dict[Part, Outcome] = {
            "parameters": parameters.compare(plain),
            "state": state.compare(last, is_forward_equal),
            "noise": noise.compare(plain),
            "schedule": schedule.compare(plain),
            "length": length.compare(last if is_forward_equal and last.plan is plain.plan else plain),
        }
        is_explained = bool(holdings or plain.facts("ties")) or self.explained or _has_lone_gradients(last)
        is_cyclic = _moves_momentum(plain) and (_rates_differ(outcomes) or not schedule.ticks_alike(plain))
        outcomes["optimizer"] = optimizer.compare(last, is_cyclic, is_explained, bool(outcomes["state"].gaps))
        outcomes["evaluation"], head.reports_agree = self._evaluation(last, is_forward_equal)
        if outcomes["evaluation"].gaps and (outcomes["state"].gaps or optimizer.between_steps(last)):
            # It may only follow from those, so each evaluation is now given the reference's state first.
            experiment.changes["resumed"] = [turn.number + 1 for turn in last.turns]
            with contextlib.suppress(Unproven):
                outcomes["evaluation"], _ = self._evaluation(experiment.whole("with the reference's state"), True)
            del experiment.changes["resumed"]
        try:
            outcomes["data"] = data.compare(plain, functools.cache(experiment.census))
        except Unproven as obstacle:
            outcomes["data"] = Outcome(doubt=f"the sides train on other samples, and {obstacle}")
        if is_compensated(head):
            outcomes["schedule"].gaps = [gap for gap in outcomes["schedule"].gaps if gap.topic != "rate"]
        if last.differing and not data.was_substituted(last):
            outcomes["data"].doubt = (
                outcomes["data"].doubt or "samples are compared through the gradients, which differ"
            )
        known = [gap for outcome in outcomes.values() for gap in outcome.gaps]
        outcomes["step"] = Outcome()
        for gap in (*holdings, *(gap for found in self.rounds for gap in found.causes)):
            if gap.topic in _PARTS and not any((gap.topic, gap.what) == (other.topic, other.what) for other in known):
                outcomes[_PARTS[gap.topic]].gaps.append(gap)
                known.append(gap)
        self._find_lines(known, last)
        for gap in known:
            if gap.is_overwritten and gap.confirmed is None and final.status == "equal":
                gap.confirmed = True
        head.gaps = known
        head.parts = {part: outcome.row(part) for part, outcome in outcomes.items() if part != "step"}

    def _evaluation(self, last: Trial, is_forward_equal: bool) -> tuple[Outcome, bool]:
        numbers = evaluation.Numbers(last)
        if not is_forward_equal and numbers.mismatches():
            return Outcome(doubt="the reported numbers differ, as they must while the forward passes do"), False
        try:
            outcome = evaluation.compare(numbers, lambda: self.experiment.repeat(last))
        except Unproven as obstacle:
            return Outcome(doubt=str(obstacle)), False
        return outcome, not (outcome.gaps or outcome.doubt) and numbers.are_telling

    def _find_lines(self, gaps: list[Gap], last: Trial) -> None:
        """What moves a tensor between two steps, or makes a reported number, shows in the calls after a step."""
        wanted = [
            gap
            for gap in gaps
            if gap.step is not None and (gap.topic in ("state", "reported") or gap.what.startswith("after the update"))
        ]
        for gap in wanted[:2]:
            assert gap.step is not None
            with contextlib.suppress(Unproven):
                traced = self.experiment.until(gap.step + 1, "finding the line", last.plan, traced_turn=gap.step + 1)
                pairs = constants.differing(traced.lead, traced.candidate, last.plan.same_layout)
                if gap.topic == "reported":
                    _explain_report(gap, traced, [pair for pair in pairs if pair.call.phase == "after"])
                    continue
                writers = [
                    call
                    for report in (*traced.candidate, *traced.lead)
                    for call in report.calls
                    if call.writes in gap.names
                ]
                lines = {call.at for call in writers}
                pair = next((pair for pair in pairs if pair.call.at in lines and pair.own and pair.theirs), None)
                if pair is not None:
                    constant = pair.gap(gap.topic, gap.step)
                    gap.what, gap.own, gap.theirs = (
                        f"{gap.what} otherwise: {constant.what}",
                        constant.own,
                        constant.theirs,
                    )
                if writers:
                    gap.at, gap.also = location(pair.call.at if pair else writers[0].at), gap.at

    def _weighting_on_both_sides(self, head: Replay) -> Replay | None:
        """Sides that cut a step into as many parts make the same mean of means, until the parts hold other samples."""
        experiment, plan = self.experiment, self.experiment.plan
        if not all(plan.is_split) or plan.repetition != 1 or plan.paired:
            return None
        with contextlib.suppress(Unproven):
            experiment.plan = plan.dealt("redealt")
            trial = experiment.until(plan.fewest - 1, "other micro-batches")
            if traced := experiment.confirmed(trial):
                found = dataclasses.replace(head, status="parted", steps=trial.steps, on_both_sides=True)
                self._diagnosis(experiment, found, trial, traced).localise(
                    experiment.aligned(traced.lead, traced.candidate)
                )
                return found if found.loss_factors and found.moved_by_redealing else None
        return None


def _explain_report(gap: Gap, traced: Trial, pairs: list[constants.Constant]) -> None:
    plan = traced.plan
    telling = (pair for pair in pairs if pair.own and pair.theirs and (plan.same_layout or not pair.is_of_counts))
    if pair := next(telling, None):
        constant = pair.gap("reported", gap.step or 0)
        gap.what = f"{constant.what} {constant.own} here and {constant.theirs} on the reference, and {gap.what}"
        gap.at, gap.also = constant.at, gap.at
    elif _evaluates_a_shard(plan.candidate, plan.reference) and not gap.what.startswith("after this step"):
        calls = [traced.candidate[0].model_calls[key] for key in evaluation.evaluations(traced.candidate[0])]
        gap.topic, gap.also = (
            "shard",
            location(next((call.at for call in calls if (gap.step or 0) + 1 in call.turns), None)),
        )


def _evaluates_a_shard(candidate: Run, reference: Run) -> bool:
    """Of the same samples as the reference's. Trainer gathers every prediction before a metric sees any."""
    if "trainer" in candidate.frameworks:
        return False

    def evaluated(run: Run) -> list[set[object]]:
        batches = ([b for b in stream.all(schema.Samples) if not b.training] for stream in run.replicas)
        return [
            {key for batch in own for key in (batch.indices if batch.draws and batch.indices else contents(batch))}
            for own in batches
        ]

    theirs, own = set().union(*evaluated(reference)), evaluated(candidate)
    return (
        0 < len(own[0]) < 0.9 * len(theirs)
        and len(own) > 1
        and len(own[0] & theirs) > 0.9 * len(own[0])
        and any(own[1:])
    )


def _moves_momentum(trial: Trial) -> bool:
    schedulers = (s for run in (trial.plan.reference, trial.plan.candidate) for s in run.first.all(schema.Scheduler))
    return any("Cycl" in scheduler.name for scheduler in schedulers)


def _rates_differ(outcomes: dict[Part, Outcome]) -> bool:
    return any(gap.topic == "rate" for gap in outcomes["schedule"].gaps)


def _has_lone_gradients(trial: Trial) -> bool:
    """A tensor that has a gradient on one side only cannot be given the other's."""
    return any(
        tensor.differs and not (tensor.own and tensor.reference)
        for step in trial.differing
        for tensor in step.gradients
    )


def _first_steps(trial: Trial) -> list[FirstStep]:
    steps = []
    for number, *sides in trial.turns[:_SHOWN_STEPS]:
        losses = [[step.loss for step in side if step.loss is not None] for side in sides]
        norms = [side[0].clip[0] if side[0].clip else side[0].norm for side in sides]
        means = [statistics.fmean(side) if side else None for side in losses]
        steps.append(FirstStep(number + 1, means[0], means[1], norms[0], norms[1]))
    return steps
