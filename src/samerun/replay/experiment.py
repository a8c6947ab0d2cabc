"""Runs the replay: the reference leads, a nudged rerun measures rounding, and the candidate is compared."""

import dataclasses
import functools
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from samerun.evidence.gradients import constant_scale
from samerun.record.replayed import MismatchedInput, Replay, ReplayedStep, relative
from samerun.record.run import Run, Runs
from samerun.replay.alignment import mismatched_input, verify
from samerun.replay.comparison import compare
from samerun.replay.exchange import Instructions, Report
from samerun.replay.later import extend
from samerun.replay.localisation import localise, location
from samerun.replay.passes import Order, run_passes
from samerun.replay.plan import Plan, Unproven, disk_for, make_plan, tensor_bytes
from samerun.staging.workspace import Setup, Workspace

# One unit in the last place of a float32.
_NUDGE = 2.0**-23
# Enough to move every activation off the kink of a ReLU that it happened to sit on.
_JITTER = 1e-3
# Beyond this, a faulty step could pass for rounding.
_COARSEST_TOLERANCE = 5e-3


def replay(
    workspace: Workspace,
    reference: Setup,
    candidate: Setup,
    runs: Runs,
    explained: bool = False,
    follow_ups: Sequence[Callable[["Experiment", Replay], None]] = (),
) -> Replay:
    """With `explained`, the records already say why the steps differ, so a difference is not traced."""
    assert runs.reference is not None
    experiment = None
    try:
        plan = make_plan(runs.reference, runs.candidate, workspace.settings.replay_steps)
        _require_room(workspace, runs.reference, plan.steps)
        experiment = Experiment(workspace, reference, candidate, plan)
        found = experiment.run(explained)
        for follow_up in follow_ups:
            follow_up(experiment, found)
        if found.status != "equal" or found.repetition != 1:
            return found
        return extend(found, runs, functools.partial(_longer, experiment, runs.reference, explained))
    except Unproven as obstacle:
        # Between devices, other inputs may be an operator's doing.
        mismatch = experiment.blame_inputs() if experiment and runs.reference.device == runs.candidate.device else None
        return Replay("unproven", str(obstacle), mismatched_input=mismatch)


def _longer(first: "Experiment", reference: Run, explained: bool, plan: Plan) -> Replay:
    _require_room(first.workspace, reference, plan.steps)
    return Experiment(first.workspace, first.reference, first.candidate, plan).run(explained)


def _require_room(workspace: Workspace, reference: Run, steps: int) -> None:
    disk, free = disk_for(reference, steps), shutil.disk_usage(workspace.folder).free
    if disk > 2**28:
        memory = 2 * max(tensor_bytes(reference)) / 1e9
        workspace.progress(
            f"the replay needs {disk / 1e9:.1f} GB of disk, and {memory:.1f} GB more memory in each process", None
        )
    if disk > free:
        raise Unproven(
            f"it needs {disk / 1e9:.1f} GB of disk and {free / 1e9:.1f} GB is free; give --scratch a larger one"
        )


@dataclasses.dataclass
class Trial:
    """A lead, and the candidate compared with it."""

    instructions: Instructions
    lead: list[Report]
    candidate: list[Report]
    steps: list[ReplayedStep]

    @property
    def differing(self) -> list[ReplayedStep]:
        return [step for step in self.steps if step.differs]


class Experiment:
    # The trial whose lead is still in the store.
    last: Trial

    def __init__(self, workspace: Workspace, reference: Setup, candidate: Setup, plan: Plan) -> None:
        self.workspace, self.reference, self.candidate, self.plan = workspace, reference, candidate, plan
        self.nudged: list[Report] = []
        self._store: str | None = None

    def run(self, explained: bool) -> Replay:
        first = self.trial(f"the reference's first {self.plan.steps} steps on both sides")
        self._require_sharp(first.steps)
        if not first.differing:
            return self._weighting_on_both_sides() or self._result("equal", first)
        self._require_grounds(first)
        found = self._result("parted", first)
        assert found.first_difference is not None
        if explained:
            return found
        traced = self.trial("tracing the difference", perturbation=_JITTER, traced_step=found.first_difference.index)
        if not traced.differing:
            if len(first.differing) > 1:
                raise Unproven("the steps differed once and agreed when run again, so one side does not repeat itself")
            return self._result("equal", traced)
        self._diagnose(found, traced)
        keyed = any("keyed" in item for report in first.candidate for item in report.neutralised)
        may_be_noise = keyed and not (found.loss_factors or constant_scale(found))
        if may_be_noise and not self.trial("ruling out the noise", noise_mode="flat").differing:
            raise Unproven("the steps agree only when all samples get one noise, so the noise could not be paired")
        return found

    def _weighting_on_both_sides(self) -> Replay | None:
        """Sides that cut a step into as many parts make the same mean of means, until the parts hold other samples."""
        plan = self.plan
        if plan.redealt is None or not plan.reference_is_split or plan.repetition != 1:
            return None
        self.plan = dataclasses.replace(plan, candidate=plan.redealt, redealt=plan.candidate, already_aligned=False)
        try:
            self.last.instructions.deal_rows = True
            differing = [step for step in self.again("candidate", {}, "other micro-batches") if step.differs]
            if not differing:
                return None
            traced = self.trial("tracing the difference", traced_step=differing[0].index)
            self._require_grounds(traced)
            found = dataclasses.replace(self._result("parted", traced), on_both_sides=True)
            self._diagnose(found, traced)
            return found if found.loss_factors and found.moved_by_redealing else None
        except Unproven:
            return None
        finally:
            self.plan = plan

    def trial(self, doing: str, **changes: Any) -> Trial:
        if self._store is not None:
            shutil.rmtree(self._store)
        plan, self._store = self.plan, str(self.workspace.new_folder("store"))
        mode: Any = "keyed with dropout" if self.workspace.settings.fix else "keyed"
        base = Instructions(True, self._store, "", plan.steps, plan.reference, plan.noise, plan.axis, True, mode)
        leading = dataclasses.replace(base, **changes)
        (lead,) = run_passes(self.workspace, [Order(self.reference, leading)], doing)
        following = dataclasses.replace(
            leading, lead=False, deals=plan.candidate, deal_rows=not plan.already_aligned, perturbation=0.0
        )
        orders = [Order(self.candidate, following)]
        if not self.nudged:
            orders.append(
                Order(self.reference, dataclasses.replace(following, deals=plan.reference, perturbation=_NUDGE))
            )
        candidate, *nudged = run_passes(self.workspace, orders, doing)
        self.nudged = self.nudged or nudged[0]
        self.last = Trial(following, lead, candidate, self._compare(lead, candidate))
        if reason := verify(lead, candidate).unconfirmed:
            raise Unproven(reason)
        return self.last

    def blame_inputs(self) -> MismatchedInput | None:
        """Tells inputs that depend on the rank from those that depend on the rest of the batch, or on noise."""
        last: Trial | None = getattr(self, "last", None)
        if last is None or not last.differing or not verify(last.lead, last.candidate).contradicted:
            return None
        told = dataclasses.replace(last.instructions, deals=self.plan.recurring, deal_rows=True, traced_step=None)
        try:
            (reports,) = run_passes(self.workspace, [Order(self.candidate, told)], "the same samples in other company")
        except Unproven:
            return None
        if any(report.doubts for report in (*last.lead, *reports)) or not (
            found := mismatched_input(last.lead, reports)
        ):
            return None
        return MismatchedInput(found[0], location(found[1].at))

    def again(
        self, side: Literal["reference", "candidate"], job: Mapping[str, Mapping[str, Any]], doing: str
    ) -> list[ReplayedStep]:
        """One more pass of a side, under a further job, compared with the last trial's lead."""
        told = dataclasses.replace(self.last.instructions, deals=getattr(self.plan, side), traced_step=None)
        (reports,) = run_passes(self.workspace, [Order(getattr(self, side), told, job)], doing)
        if reason := verify(self.last.lead, reports).unconfirmed:
            raise Unproven(reason)
        return self._compare(self.last.lead, reports)

    def _compare(self, lead: list[Report], others: list[Report]) -> list[ReplayedStep]:
        return [step for step in compare(lead, self.nudged, others) if step.index not in self.plan.ignored]

    def _require_sharp(self, steps: list[ReplayedStep]) -> None:
        sizes = [tensor.reference for step in steps for tensor in step.gradients]
        if not all(map(math.isfinite, sizes)) or not any(sizes):
            raise Unproven("the reference's own gradients are zero or not finite in its first steps")
        tolerance = max(relative(step.gradients, "tolerance") for step in steps)
        if not tolerance <= _COARSEST_TOLERANCE:
            floor = max(relative(step.gradients, "floor") for step in steps)
            raise Unproven(
                f"the reference does not repeat itself: a rerun moves its own gradient by {floor:.1g}. "
                "Look for weights in 16 bits, or for randomness from outside torch, numpy and `random`"
            )

    def _require_grounds(self, trial: Trial) -> None:
        """A difference is only reported where nothing but the sides' arithmetic can have made it."""
        doubts = [doubt for report in (*trial.lead, *trial.candidate) for doubt in report.doubts]
        if reason := verify(trial.lead, trial.candidate).contradicted or next(iter(doubts), None):
            raise Unproven(reason)

    def _result(self, status: Any, trial: Trial) -> Replay:
        neutralised = dict.fromkeys(item for report in (*trial.lead, *trial.candidate) for item in report.neutralised)
        return Replay(status, "", trial.steps, ["initial weights", "sample order", *neutralised], self.plan.repetition)

    def _diagnose(self, found: Replay, traced: Trial) -> None:
        step = next(step for step in traced.steps if step.index == traced.instructions.traced_step)
        found.loss_at = location(traced.candidate[0].loss_at)
        found.rescaled = _clipping_factors(traced.candidate)
        alignment = verify(traced.lead, traced.candidate)
        if not (alignment.placed or alignment.ragged):
            return
        floor = relative(step.gradients, "floor")
        found.parting, factors = localise(traced.lead, traced.candidate, floor, alignment.ragged)
        found.loss_factors = [factors] if factors else None
        if self.plan.redealt is None or not (found.parting or factors):
            return
        order = Order(self.candidate, dataclasses.replace(traced.instructions, deals=self.plan.redealt, deal_rows=True))
        try:
            (redealt,) = run_passes(self.workspace, [order], "dealing the same samples to other ranks")
        except Unproven:
            return
        alignment = verify(traced.lead, redealt)
        before, after = traced.candidate[0].sketch, redealt[0].sketch
        aligned = (alignment.placed or alignment.ragged) and not alignment.contradicted
        if aligned and len(before) == len(after) and any(before):
            moved = math.dist(before, after) / math.hypot(*before)
            found.moved_by_redealing = moved if moved > max(10 * relative(step.gradients, "tolerance"), 1e-4) else 0.0


def _clipping_factors(reports: list[Report]) -> list[float] | None:
    """Only where the ranks that changed their gradient all brought it to one norm, as clipping does."""
    norms = [report.local_norms for report in reports]
    if not all(len(pair) == 2 and pair[0] for pair in norms):
        return None
    changed = [after for before, after in norms if not math.isclose(before, after, rel_tol=1e-4)]
    return [after / before for before, after in norms] if changed and max(changed) < 1.001 * min(changed) else None
