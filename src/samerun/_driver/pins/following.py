"""The replay of a candidate whose lead was run when the pin was made, and cannot be asked anything more."""

import contextlib
import copy
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from samerun._core.replay import Call, Pairing, Pinning, Report
from samerun._core.secrets import Secrets
from samerun._core.shelf import Shelf
from samerun._driver.compare.tolerance import compare, stays_off
from samerun._driver.compare.trial import Trial
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pairing.paired_steps import changes_since, paired, real_steps
from samerun._driver.pairing.plan import Plan, Unproven, require_paired_steps
from samerun._driver.pairing.room import room_for
from samerun._driver.pins import condensing, supplying
from samerun._driver.pins.file import Pin
from samerun._driver.records.replayed import Gap, ReplayedStep
from samerun._driver.records.run import Run
from samerun._driver.replay import constants
from samerun._driver.replay.alignment import Alignment
from samerun._driver.replay.experiment import NUDGE, Experiment, Order, cut, is_large, pairings

AS_PINNED = "to decide it, divide the batch as the pinned run did, or check against the old code itself"
_LIMITING = re.compile(r"_*(clamp\w*|clip|hardtanh|threshold|[gl][te]|greater\w*|less\w*|huber_loss|smooth_l1_loss)_*")
_RETRIES = (NUDGE, -NUDGE, 2 * NUDGE)


def _is_a_limit(call: Call) -> bool:
    return bool(call.scalars and _LIMITING.fullmatch(call.name))


def plan_against(pin: Pin, reference: Run, candidate: Run) -> Plan:
    require_paired_steps(reference, candidate, min(pin.fewest, real_steps(candidate)))
    reach = paired(reference, candidate)
    # The pinned run went on from that step's update.
    if lacking := reach.unpaired[0]:
        reach.cut_short = f"the pinned run ends a pass with a step that this one lacks, its step {lacking[0] + 1:,}"
    last = min([*lacking[:1], *(stop for _, stop in reach.ranges)], default=None)
    reach.ranges = pin.ranges if last is None else cut(pin.ranges[:1], max(last - 1, 0))
    # Where the candidate changes outside those, its schedule stays unverified.
    reach.changes = changes_since((reference, candidate), reach, pin.ranges[0][1])
    plan = Plan(reference, candidate, reach, pin.fewest, is_pinned=True).dealt("plain")
    if plan.axis:
        raise Unproven(f"the samples lie along the batch's second axis, which the pin could not tell; {AS_PINNED}")
    return plan


def learnt_pairings(trial: Trial) -> tuple[dict[str, Pairing], list[str]]:
    """Of the draws whose keying the two layouts settle: those that the lead had keyed so, and those that it had not."""
    learnt = pairings(trial.lead, trial.candidate, bool(trial.instructions.deals[0][0].loops))
    new = {site: how for site, how in learnt.items() if site not in trial.instructions.pairings}
    axes = {site: {shape[1] for shape in draws.shapes} for site, draws in trial.lead[0].draws.items()}
    used = {site: how for site, how in new.items() if axes.get(site) == {-1 if how == "shared" else how}}
    # Dropout on padded rows is keyed alike if the padding is at their ends. Dealing them again shows that.
    is_padded = {site for site, how in new.items() if how == "flat" and trial.lead[0].draws[site].kind == "dropout"}
    return used, sorted(new.keys() - used.keys() - {site for site in is_padded if axes[site] == _own_axes(trial, site)})


def _own_axes(trial: Trial, site: str) -> set[int]:
    return {shape[1] for report in trial.candidate if site in report.draws for shape in report.draws[site].shapes}


class AgainstAPin(Experiment):
    def __init__(self, workspace: Workspace, pin: Pin, reference: Setup, candidate: Setup, plan: Plan) -> None:
        super().__init__(workspace, reference, candidate, plan, room_for(plan.reference, 0, may_fold=True))
        self.pin, self._floor, self._secrets = pin, pin.nudged[0], Secrets([str(candidate.command)])
        self.changes.update(folds=True, pin=Pinning(pin.width), smooth=pin.smooth, pairings=pin.pairings)
        # The last trial that described the candidate's own samples.
        self._described: Trial | None = None
        self._store = str(workspace.new_folder("store"))
        with contextlib.closing(Shelf(self._store, reads_others=False)) as shelf:
            for name, content in pin.shelved.items():
                shelf.put(name, content)
            for loader, pairs in pin.indices.items():
                for sample, index in zip(*pairs, strict=False):
                    shelf.put(f"{loader} {sample}", str(index).encode())

    def _run(self, orders: Sequence[Order], doing: str) -> list[list[Report]]:
        if any(order.setup is self.setups[0] for order in orders):
            raise Unproven("that needs the pinned run itself")
        sides = super()._run([dataclasses.replace(order, skims=self.pin.skims) for order in orders], doing)
        for report in (report for side in sides for report in side):
            condensing.veil(report, self._secrets)
            known = condensing.shortened(report.lines, self.pin.reported)
            report.lines = [short or line for short, line in zip(known, report.lines, strict=True)]
        return sides

    def _lead(self, doing: str, plan: Plan, changes: Mapping[str, Any]) -> list[Report]:
        if plan.paired or plan.dealing == "uniform" or {"flat_noise", "resumed"} & {*changes, *self.changes}:
            raise Unproven(f"the step differs, perhaps only by how its samples or noise fall into batches; {AS_PINNED}")
        lead = copy.deepcopy(self.pin.lead)
        for report, trace in zip(lead, self.pin.traces.get(changes.get("traced_turn", -1), ()), strict=False):
            report.traced, report.calls = trace.outputs, trace.calls
        return lead

    def whole(self, doing: str) -> Trial:
        trial = self._whole(doing)
        if trial.differing and (as_the_lead := learnt_pairings(trial)[0]):
            self.changes["pairings"] = as_the_lead | self.changes["pairings"]
            trial = self._whole("pairing the noise")
        return trial

    def _whole(self, doing: str) -> Trial:
        pinning, told = self.changes["pin"], self._told(1, self.plan, {})
        if told.substitute and pinning.supplied is None:
            names = sorted(
                {name for report in self.pin.lead for sample in report.samples for name in sample.selections}
            )
            pinning = Pinning(pinning.width, str(self.workspace.new_folder("samples")), selections=names)
            trial = self._described = self._followed(doing, pin=pinning)
            if supplied := supplying.found_among_its_own(trial):
                self.changes["pin"] = dataclasses.replace(pinning, supplied=supplied)
                trial = self._followed("with the pin's samples")
        else:
            trial = self._followed(doing)
        if not trial.turns:
            raise Unproven(f"the pin's samples could not be dealt to the candidate; {AS_PINNED}")
        return trial

    def _followed(self, doing: str, **changes: Any) -> Trial:
        lead, told = self._lead(doing, self.plan, {}), self._told(1, self.plan, changes)
        (reports,) = self._run([self._order(1, told)], doing)
        steps = compare(lead, self._floor, reports, self.plan.still)
        self.last = Trial(self.plan, told, lead, reports, steps, self.pin.nudged)
        return self.last

    def other_limit(self) -> Gap | None:
        """A threshold that made-up weights never reach changes no gradient, but it shows among the calls."""
        turn = max(self.pin.traces, default=None)
        if turn is None or not any(map(_is_a_limit, self.pin.traces[turn][0].calls)):
            return None
        traced = self.until(turn, "comparing the limits", traced_turn=turn)
        pairs = constants.differing(traced.lead, traced.candidate, self.plan.same_layout)
        limits = (pair for pair in pairs if pair.theirs and pair.own and _is_a_limit(pair.call))
        return next((pair.gap("loss", turn) for pair in limits if self.plan.same_layout or not pair.is_of_counts), None)

    def repeat(self, trial: Trial) -> list[Report]:
        """The numbers that did not repeat were left out of the pin."""
        return trial.lead

    def census(self) -> tuple[list[Report], list[Report]]:
        if self._described and (taken := supplying.censuses(self._described)):
            return taken
        raise Unproven(f"a pin does not know the rest of its data set; {AS_PINNED}")

    def aligned(self, lead: list[Report], other: list[Report]) -> Alignment:
        """A pin has no inputs to set beside the candidate's. `PinnedDiagnosis` makes up for that."""
        return Alignment()

    def confirmed(self, trial: Trial) -> Trial | None:
        """Only the candidate can be nudged, and only by so little that the pin still holds for it."""

        def is_plain(step: ReplayedStep) -> bool:
            return is_large(step) or stays_off(trial.steps, trial.steps.index(step))

        suspects = [step for step in trial.differing if not is_plain(step)]
        plain = next(filter(is_plain, trial.differing), None)
        if plain is not None:
            # Behind a difference of the weights, only the first step that differs says anything.
            last = plain.index if any(report.doubts for report in trial.candidate) else math.inf
            known = (step for step in trial.differing if step.index in self.pin.traces and step.index <= last)
            first = next(known, plain)
            traced = self.until(first.index, "tracing the difference", traced_turn=first.index)
            if all(step.index != first.index for step in traced.differing):
                raise Unproven(f"step {first.index + 1:,} differed, and agreed when it was run again")
            return traced
        for nudge in _RETRIES if suspects else ():
            told = self._told(
                1, self.plan, {"ranges": cut(self.plan.reach.ranges, suspects[-1].index), "perturbation": nudge}
            )
            (reports,) = self._run([self._order(1, told)], "the steps that differ, once more")
            agreeing = {
                s.index for s in compare(trial.lead, self._floor, reports, self.plan.still) if not s.gradients_differ
            }
            for step in suspects:
                step.excused = step.index in agreeing
            if not (suspects := [step for step in suspects if not step.excused]):
                break
        if suspects:
            raise Unproven(
                f"step {suspects[0].index + 1:,} differs by little, as it may where rounding tips a ReLU; "
                "to decide it, check against the old code itself"
            )
        return None
