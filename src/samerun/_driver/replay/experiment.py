"""Runs trials: the reference leads, a nudged rerun measures rounding, and the candidate is compared with the lead."""

import dataclasses
import shutil
import statistics
from collections.abc import Mapping
from typing import Any, Literal

from samerun._core.jobs import Job
from samerun._core.replay import Instructions, Report
from samerun._driver.compare import evaluation, state
from samerun._driver.compare.tolerance import LARGEST_FLIP, compare, stays_off
from samerun._driver.compare.trial import Trial
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pairing.plan import Plan, Unproven
from samerun._driver.records.replayed import ReplayedStep, relative
from samerun._driver.replay.draw_pairing import pairings
from samerun._driver.replay.passes import Order, run_passes

# One unit in the last place of a float32.
_NUDGE = 2.0**-23
# Enough to move every activation off the kink of a ReLU that it happened to sit on.
_JITTER = 1e-3
# Beyond this, a faulty step could pass for rounding.
_COARSEST_TOLERANCE = 5e-3
_MOST_RETRIES = 5
# How unlikely it must be that rounding alone has thrown one step off every time.
_CHANCE = 2e-3
_DOES_NOT_REPEAT = "steps differed, and agreed when they were run again, so one side does not repeat itself"


class Experiment:
    """`plan` and `changes` are what has been learnt, or neutralised, so far. They hold for all further trials."""

    # The trial whose lead is still in the store.
    last: Trial
    _floor: Report

    def __init__(self, workspace: Workspace, reference: Setup, candidate: Setup, plan: Plan) -> None:
        self.workspace, self.setups, self.plan = workspace, (reference, candidate), plan
        self.changes: dict[str, Any] = {}
        self._store: str | None = None
        # A run that was short enough to be trained whole has not shown yet that it can be skimmed.
        self._may_skim = not (plan.reference.skimmed or plan.candidate.skimmed)

    def _told(self, side: int, plan: Plan, changes: Mapping[str, Any]) -> Instructions:
        told = plan.instructions(side)
        changes = {**self.changes, **changes, "store": self._store}
        changes["substitute"] = told.substitute or changes.get("substitute", False)
        # What undoes a cause is for the candidate alone.
        return dataclasses.replace(told, **{**changes, **({} if side else {"loss_factor": 1.0, "amended": []})})

    def _order(self, side: int, told: Instructions, **options: Any) -> Order:
        run = self.plan.candidate if side else self.plan.reference
        return Order(self.setups[side], told, skims=run.skimmed or self._may_skim, **options)

    def _lead(self, doing: str, plan: Plan, changes: Mapping[str, Any]) -> list[Report]:
        if self._store is not None:
            shutil.rmtree(self._store)
        self._store = str(self.workspace.new_folder("store"))
        told = dataclasses.replace(self._told(0, plan, changes), lead=True)
        return run_passes(self.workspace, [self._order(0, told)], doing)[0]

    def whole(self, doing: str) -> Trial:
        """Over all the plan's steps, once more for as long as that teaches how to pair the noise."""
        try:
            trial = self._whole(doing)
        except Unproven:
            if not self._may_skim or len(self.plan.reach.ranges) < 2:
                raise
            self._may_skim = False
            trial = self._whole(doing)
        for _ in range(2):
            known = self.changes.get("pairings", {})
            new = {**pairings(trial.lead, trial.candidate, bool(trial.instructions.deals[0][0].loops)), **known}
            agrees = not (trial.differing or state.moved(trial, "buffer", "weight"))
            if new == known or (agrees and not evaluation.Numbers(trial).mismatches()):
                break
            self.changes["pairings"] = new
            trial = self._whole("pairing the noise")
        return trial

    def _whole(self, doing: str) -> Trial:
        plan = self.plan
        lead = self._lead(doing, plan, {})
        told = self._told(1, plan, {})
        spoiled = evaluation.evaluations(lead[0]) if lead[0].lines else []
        rerun = dataclasses.replace(self._told(0, plan, {}), perturbation=_NUDGE, spoiled=spoiled)
        if not spoiled:
            rerun.ranges = rerun.ranges[:1]
        orders = [self._order(1, told), self._order(0, rerun, is_optional=bool(spoiled))]
        candidate, nudged = run_passes(self.workspace, orders, doing)
        floor = nudged[0] if nudged else None
        if floor is None or (spoiled and not self._is_sharp(compare(lead, floor, nudged, {}))):
            # The script did not survive that, or trains on what was taken for an evaluation.
            nudged = self._rerun(plan)
        self._floor = nudged[0]
        self.last = Trial(plan, told, lead, candidate, compare(lead, self._floor, candidate, plan.still), nudged)
        self._require_sharp(self.last)
        return self.last

    def _rerun(self, plan: Plan) -> list[Report]:
        """The reference once more, after the last trial's lead."""
        told = dataclasses.replace(self._told(0, plan, {}), perturbation=_NUDGE)
        return run_passes(self.workspace, [self._order(0, told)], "the reference once more")[0]

    def repeat(self, trial: Trial) -> list[Report]:
        """A whole trial's lead once more."""
        return self._lead("the reference once more", trial.plan, {})

    def until(self, turn: int, doing: str, plan: Plan | None = None, **changes: Any) -> Trial:
        """A trial that ends with this turn. A `perturbation` is the lead's."""
        plan = plan or self.plan
        changes["ranges"] = _cut(plan.reach.ranges, turn)
        lead = self._lead(doing, plan, changes)
        told = self._told(1, plan, {**changes, "perturbation": 0.0})
        (candidate,) = run_passes(self.workspace, [self._order(1, told)], doing)
        self.last = Trial(plan, told, lead, candidate, compare(lead, self._floor, candidate, plan.still, False))
        return self.last

    def candidate_again(self, doing: str, **changes: Any) -> Trial:
        """After the last trial's lead."""
        last, told = self.last, dataclasses.replace(self.last.instructions, **changes)
        (reports,) = run_passes(self.workspace, [self._order(1, told)], doing)
        return Trial(
            last.plan, told, last.lead, reports, compare(last.lead, self._floor, reports, last.plan.still, False)
        )

    def again(self, side: Literal["reference", "candidate"], job: Job, doing: str, until: int) -> list[ReplayedStep]:
        """One more pass of a side up to that turn, under a further job, compared with the last trial's lead."""
        last = self.last
        changes = {key: getattr(last.instructions, key) for key in ("substitute", "flat_noise")}
        changes["ranges"] = _cut(last.instructions.ranges, until)
        told = self._told(int(side == "candidate"), last.plan, changes)
        (reports,) = run_passes(self.workspace, [self._order(int(side == "candidate"), told, job=job)], doing)
        if not (steps := compare(last.lead, self._floor, reports, last.plan.still, False)):
            raise Unproven("the samples could not be dealt again")
        return steps

    def census(self) -> tuple[list[Report], list[Report]]:
        orders = [self._order(side, self._told(side, self.plan, {"census": True})) for side in (0, 1)]
        for order, is_lead in zip(orders, (True, False), strict=True):
            order.instructions.lead, order.skims = is_lead, False
            order.instructions.store = str(self.workspace.new_folder("census"))
        theirs, own = run_passes(self.workspace, orders, "reading both data sets")
        return theirs, own

    def confirmed(self, trial: Trial) -> Trial | None:
        """The first step that differs again from slightly other weights, traced. The others are excused."""
        suspects = {step.index: step for step in trial.differing}
        chance, tries = len(suspects) / max(len(trial.steps), 1), 0
        while suspects:
            first = suspects[min(suspects)]
            is_plain = stays_off(trial.steps, trial.steps.index(first)) or _is_large(first)
            last = first.index if is_plain else max(suspects)
            if (tries := tries + 1) > _MOST_RETRIES:
                raise Unproven(_DOES_NOT_REPEAT)
            traced = self.until(last, "tracing the difference", perturbation=_JITTER * tries, traced_turn=first.index)
            again = {step.index for step in traced.differing}
            if first.index in again and (is_plain or len(trial.differing) * chance**tries < _CHANCE or tries > 2):
                return traced
            reached = {step.index for step in traced.steps}
            if first.index not in reached:
                raise Unproven(f"step {first.index + 1:,} differed, and was not reached when it was run again")
            for index in reached.intersection(suspects) - again:
                suspects.pop(index).excused = True
        # A routing that rounding tips may throw a rare step far off. More of them are a fault that comes and goes.
        if sum(step.excused and _is_large(step) for step in trial.steps) > 1 + len(trial.steps) // 100:
            for step in trial.steps:
                step.excused &= not _is_large(step)
            raise Unproven(_DOES_NOT_REPEAT)
        return None

    @staticmethod
    def _is_sharp(steps: list[ReplayedStep]) -> bool:
        errors = [relative(step.gradients) for step in steps if any(tensor.reference for tensor in step.gradients)]
        return not errors or sorted(errors)[len(errors) * 9 // 10] < LARGEST_FLIP

    def _require_sharp(self, trial: Trial) -> None:
        if not trial.turns:
            raise Unproven("the reference's samples could not be dealt to the candidate; load them with a DataLoader")
        steps = [step for step in trial.steps if any(tensor.reference for tensor in step.gradients)]
        if not steps:
            raise Unproven("the reference's own gradients are zero or not finite")
        tolerance = statistics.median(relative(step.gradients, "tolerance") for step in steps)
        if not tolerance <= _COARSEST_TOLERANCE:
            floor = statistics.median(relative(step.gradients, "floor") for step in steps)
            raise Unproven(
                f"the reference does not repeat itself: a rerun moves its own gradient by {floor:.1g}. "
                "Look for weights in 16 bits, or for randomness from outside torch, numpy and `random`"
            )


def _is_large(step: ReplayedStep) -> bool:
    return not max(relative(step.gradients), abs((step.unclipped_ratio or 1) - 1)) <= LARGEST_FLIP


def _cut(ranges: list[tuple[int, int]], last: int) -> list[tuple[int, int]]:
    return [(start, min(stop, last + 1)) for start, stop in ranges if start <= last]
