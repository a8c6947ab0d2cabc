"""Runs the replay's passes: the reference leads, a nudged rerun measures rounding, and the candidate is compared.

Both sides' draws show how each must be keyed, where one side alone could only guess from a shape.
"""

import dataclasses
import json
import pickle
import shutil
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from samerun._core.errors import OWN_FAILURE
from samerun._core.jobs import Job, Recording, Skim
from samerun._core.replay import DrawSite, Instructions, Pairing, Report
from samerun._driver.compare import evaluation, state
from samerun._driver.compare.tolerance import LARGEST_FLIP, compare, stays_off
from samerun._driver.compare.trial import Trial
from samerun._driver.launch.waiting import Watch, wait_for
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pairing.paired_steps import step_of
from samerun._driver.pairing.plan import Plan, Unproven
from samerun._driver.pairing.room import Room
from samerun._driver.pairing.stages import joined
from samerun._driver.records.replayed import ReplayedStep, relative
from samerun._driver.replay.alignment import Alignment, verify

# One unit in the last place of a float32.
NUDGE = 2.0**-23
# Enough to move every activation off the kink of a ReLU that it happened to sit on.
_JITTER = 1e-3
# Beyond this, a faulty step could pass for rounding.
_COARSEST_TOLERANCE = 5e-3
_MOST_RETRIES = 5
# How unlikely it must be that rounding alone has thrown one step off every time.
_CHANCE = 2e-3
OWN_REPLAY = "samerun's replay"
_DOES_NOT_REPEAT = "steps differed, and agreed when they were run again, so one side does not repeat itself"

# A draw without gradients in fewer of the turns than this belongs to an evaluation.
_ROUTINE_SHARE = 0.3


@dataclasses.dataclass
class Order:
    setup: Setup
    instructions: Instructions
    job: Job = dataclasses.field(default_factory=Job)
    # The steps between the ranges are skimmed, and not trained with the weights standing still.
    skims: bool = False
    # It may end or fail wherever it likes.
    is_optional: bool = False


def run_passes(workspace: Workspace, orders: Sequence[Order], doing: str) -> list[list[Report]]:
    """For each order, the reports of its ranks."""
    watches = []
    if reason := workspace.must_stop():
        raise Unproven(reason)

    def tick() -> str:
        workspace.progress(f"replaying: {doing}", None)
        return workspace.must_stop()

    for order in orders:
        folder = workspace.new_folder(f"replay-{order.setup.name}")
        file = folder / "instructions.pickle"
        file.write_bytes(pickle.dumps(dataclasses.replace(order.instructions, output=str(folder)), protocol=5))
        job = order.job | _skimming(workspace, order, folder) | Job(replay=str(file))
        # Under skimming, each rank has the recorder's status beside the replay's.
        ranks = len(order.instructions.deals) * (1 + (job.skim is not None))
        running = workspace.start(order.setup, job, folder)
        watches.append(Watch(running, folder, folder, workspace.settings.timeout, ranks))
        if (not workspace.side_by_side or order is orders[-1]) and not wait_for(watches, tick):
            raise Unproven(workspace.cut_short)
    return [_reports(order, watch, workspace.own_failures) for order, watch in zip(orders, watches, strict=True)]


def _skimming(workspace: Workspace, order: Order, folder: Path) -> Job:
    told, settings = order.instructions, workspace.settings
    if not order.skims or len(told.ranges) < 2:
        return Job()
    # A step that only this side has may come just before a range, or within one.
    real = [
        [step_of(start - 1, told.unpaired) + 1 if start else 0, step_of(stop, told.unpaired)]
        for start, stop in told.ranges
    ]
    skim = Skim(str(folder), 2 * settings.skim_seconds, real_steps=real)
    return Job(recording=Recording(str(folder), checking=True), skim=skim)


def _reports(order: Order, watch: Watch, failures: list[str]) -> list[Report]:
    reports = sorted(map(_read, watch.record.glob("report-*.json")), key=lambda report: report.rank)
    if obstacles := [obstacle for report in reports for obstacle in report.obstacles]:
        raise Unproven(obstacles[0])
    whole = [report for report in reports if report.ending != "crashed" or order.is_optional]
    if len({report.rank for report in whole}) < len(order.instructions.deals) and not order.is_optional:
        raise _failure(order.setup.name, watch, failures)
    return joined(whole, order.instructions.pipelines)


def _failure(side: str, watch: Watch, failures: list[str]) -> Unproven:
    """The script ran when it was only observed, so the replay is to blame."""
    failed = next((index for index, code in enumerate(watch.exit_codes) if code), 0)
    crashes = sorted(watch.record.glob("*.traceback"), key=lambda file: file.stat().st_mtime_ns)
    trace = crashes[0].read_text(errors="replace") if crashes else watch.running.output(failed, 20)
    how = "hung" if watch.hung else "failed" if crashes or any(watch.exit_codes) else "ended early"
    reason = f"{OWN_REPLAY} of the {side} {how}"
    failures.append(f"{reason}, although the script ran as it is. {OWN_FAILURE}\n{trace.rstrip()}")
    return Unproven(reason)


def _read(file: Path) -> Report:
    # The standard library's reader, which accepts the NaN of a step that overflowed.
    return msgspec.convert(json.loads(file.read_text()), Report, str_keys=True)


class Experiment:
    """`plan` and `changes` are what has been learnt, or neutralised, so far. They hold for all further trials."""

    # The trial whose lead is still in the store.
    last: Trial
    _floor: Report

    def __init__(self, workspace: Workspace, reference: Setup, candidate: Setup, plan: Plan, room: Room) -> None:
        self.workspace, self.setups, self.plan, self._room = workspace, (reference, candidate), plan, room
        self.changes: dict[str, Any] = {"folds": room.is_folded}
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

    def _run(self, orders: Sequence[Order], doing: str) -> list[list[Report]]:
        return run_passes(self.workspace, orders, doing)

    def aligned(self, lead: list[Report], other: list[Report]) -> Alignment:
        return verify(lead, other)

    def _lead(self, doing: str, plan: Plan, changes: Mapping[str, Any]) -> list[Report]:
        if self._store is not None:
            shutil.rmtree(self._store)
        self._store = str(self.workspace.new_folder("store"))
        told = dataclasses.replace(self._told(0, plan, changes), lead=True)
        return self._run([self._order(0, told)], doing)[0]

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
            if self._may_copy(trial):
                trial = self._whole("with copies of the reference's weights")
        for _ in range(2):
            known = self.changes.get("pairings", {})
            new = {**pairings(trial.lead, trial.candidate, bool(trial.instructions.deals[0][0].loops)), **known}
            agrees = not (trial.differing or state.moved(trial, "buffer", "weight"))
            evaluates = any(" without gradients" in site for site in new.keys() - known.keys())
            if new == known or (agrees and not (evaluates and evaluation.Numbers(trial).mismatches())):
                break
            self.changes["pairings"] = new
            trial = self._whole("pairing the noise")
        return trial

    def _may_copy(self, trial: Trial) -> bool:
        """From now on, those that differed. A frozen tensor from a file is no draw, and the largest part of a model."""
        first, later = trial.uncopied_at_start, trial.uncopied_later
        if any(map(trial.lead[0].loaded.get, first)):
            return False
        # What moves otherwise may only follow from another start.
        key, sizes = ("copied_at_start", first) if first else ("copied_throughout", later)
        values = sum(sizes.values())
        if not sizes or not self._room.holds_copies(values, 0 if first else values, self.plan.turns):
            return False
        self.changes[key] = [*self.changes.get(key, ()), *sizes]
        return True

    def _whole(self, doing: str) -> Trial:
        plan = self.plan
        lead = self._lead(doing, plan, {})
        told = self._told(1, plan, {})
        spoiled = evaluation.evaluations(lead[0]) if lead[0].lines else []
        rerun = dataclasses.replace(self._told(0, plan, {}), perturbation=NUDGE, spoiled=spoiled)
        if not spoiled:
            rerun.ranges = rerun.ranges[:1]
        orders = [self._order(1, told), self._order(0, rerun, is_optional=bool(spoiled))]
        candidate, nudged = self._run(orders, doing)
        floor = nudged[0] if nudged else None
        if floor is None or (spoiled and not self._is_sharp(compare(lead, floor, nudged, {}))):
            # The script did not survive that, or trains on what was taken for an evaluation.
            nudged = self._rerun(plan)
        self._floor = nudged[0]
        self.last = Trial(plan, told, lead, candidate, compare(lead, self._floor, candidate, plan.still), nudged)
        if self._is_coarse(self.last) and not self.changes.get("smooth"):
            self.changes["smooth"] = True
            return self._whole("with ReLU's kink rounded off")
        self._require_sharp(self.last)
        return self.last

    def _rerun(self, plan: Plan) -> list[Report]:
        """The reference once more, after the last trial's lead."""
        told = dataclasses.replace(self._told(0, plan, {}), perturbation=NUDGE)
        return self._run([self._order(0, told)], "the reference once more")[0]

    def repeat(self, trial: Trial) -> list[Report]:
        """A whole trial's lead once more."""
        return self._lead("the reference once more", trial.plan, {})

    def until(self, turn: int, doing: str, plan: Plan | None = None, **changes: Any) -> Trial:
        """A trial that ends with this turn. A `perturbation` is the lead's."""
        plan = plan or self.plan
        changes["ranges"] = cut(plan.reach.ranges, turn)
        lead = self._lead(doing, plan, changes)
        told = self._told(
            1, plan, {**changes, "perturbation": 0.0, "leads_perturbation": changes.get("perturbation", 0.0)}
        )
        (candidate,) = self._run([self._order(1, told)], doing)
        self.last = Trial(plan, told, lead, candidate, compare(lead, self._floor, candidate, plan.still, False))
        return self.last

    def candidate_again(self, doing: str, **changes: Any) -> Trial:
        """After the last trial's lead."""
        last, told = self.last, dataclasses.replace(self.last.instructions, **changes)
        (reports,) = self._run([self._order(1, told)], doing)
        return Trial(
            last.plan, told, last.lead, reports, compare(last.lead, self._floor, reports, last.plan.still, False)
        )

    def again(self, side: Literal["reference", "candidate"], job: Job, doing: str, until: int) -> list[ReplayedStep]:
        """One more pass of a side up to that turn, under a further job, compared with the last trial's lead."""
        last = self.last
        changes = {
            key: getattr(last.instructions, key) for key in ("substitute", "flat_noise", "smooth", "leads_perturbation")
        }
        changes["ranges"] = cut(last.instructions.ranges, until)
        told = self._told(int(side == "candidate"), last.plan, changes)
        (reports,) = self._run([self._order(int(side == "candidate"), told, job=job)], doing)
        if not (steps := compare(last.lead, self._floor, reports, last.plan.still, False)):
            raise Unproven("the samples could not be dealt again")
        return steps

    def census(self) -> tuple[list[Report], list[Report]]:
        orders = [self._order(side, self._told(side, self.plan, {"census": True})) for side in (0, 1)]
        for order, is_lead in zip(orders, (True, False), strict=True):
            order.instructions.lead, order.skims = is_lead, False
            order.instructions.store = str(self.workspace.new_folder("census"))
        theirs, own = self._run(orders, "reading both data sets")
        return theirs, own

    def confirmed(self, trial: Trial) -> Trial | None:
        """The first step that differs again from slightly other weights, traced. The others are excused."""
        suspects = {step.index: step for step in trial.differing}
        chance, tries = len(suspects) / max(len(trial.steps), 1), 0
        while suspects:
            first = suspects[min(suspects)]
            is_plain = stays_off(trial.steps, trial.steps.index(first)) or is_large(first)
            last = first.index if is_plain else max(suspects)
            if (tries := tries + 1) > _MOST_RETRIES:
                raise Unproven(_DOES_NOT_REPEAT)
            changes = {"perturbation": _JITTER * tries, "traced_turn": first.index}
            traced = self.until(last, "tracing the difference", None, **changes)
            repeated = next((step for step in traced.differing if step.index == first.index), None)
            if repeated and _is_off_alike(first, repeated):
                return traced
            # Another ReLU may flip in each try. Rounding them off could hide a fault, so that comes second.
            if repeated and not (is_large(first) or self.changes.get("smooth")):
                traced = self.until(last, "tracing the difference", None, smooth=True, **changes)
            again = {step.index for step in traced.differing}
            if first.index in again and (is_plain or len(trial.differing) * chance**tries < _CHANCE or tries > 2):
                return traced
            reached = {step.index for step in traced.steps}
            if first.index not in reached:
                raise Unproven(f"step {first.index + 1:,} differed, and was not reached when it was run again")
            for index in reached.intersection(suspects) - again:
                suspects.pop(index).excused = True
        # A routing that rounding tips may throw a rare step far off. More of them are a fault that comes and goes.
        if sum(step.excused and is_large(step) for step in trial.steps) > 1 + len(trial.steps) // 100:
            for step in trial.steps:
                step.excused &= not is_large(step)
            raise Unproven(_DOES_NOT_REPEAT)
        return None

    @staticmethod
    def _is_sharp(steps: list[ReplayedStep]) -> bool:
        errors = [relative(step.gradients) for step in steps if any(tensor.reference for tensor in step.gradients)]
        return not errors or sorted(errors)[len(errors) * 9 // 10] < LARGEST_FLIP

    @staticmethod
    def _is_coarse(trial: Trial) -> bool:
        tolerances = [relative(step.gradients, "tolerance") for step in _with_gradients(trial)]
        return not statistics.median(tolerances or [0]) <= _COARSEST_TOLERANCE

    def _require_sharp(self, trial: Trial) -> None:
        if not trial.turns:
            raise Unproven("the reference's samples could not be dealt to the candidate; load them with a DataLoader")
        if not (steps := _with_gradients(trial)):
            raise Unproven("the reference's own gradients are zero or not finite")
        if self._is_coarse(trial):
            floor = statistics.median(relative(step.gradients, "floor") for step in steps)
            raise Unproven(
                f"the reference does not repeat itself: a rerun moves its own gradient by {floor:.1g}. "
                "Look for randomness from outside torch, numpy and `random`"
            )


def _with_gradients(trial: Trial) -> list[ReplayedStep]:
    return [step for step in trial.steps if any(tensor.reference for tensor in step.gradients)]


def is_large(step: ReplayedStep) -> bool:
    return not max(relative(step.gradients), abs((step.unclipped_ratio or 1) - 1)) <= LARGEST_FLIP


def _is_off_alike(one: ReplayedStep, other: ReplayedStep) -> bool:
    """In every tensor. A flip's size is chance, and a fault's hardly changes with the weights."""
    errors = {tensor.name: tensor.error for tensor in other.gradients}
    slack = 0.05 * max(tensor.error for tensor in one.gradients)
    return all(abs(tensor.error - errors.get(tensor.name, 0.0)) <= slack for tensor in one.gradients)


def cut(ranges: list[tuple[int, int]], last: int) -> list[tuple[int, int]]:
    return [(start, min(stop, last + 1)) for start, stop in ranges if start <= last]


def pairings(lead: list[Report], candidate: list[Report], has_loader: bool) -> dict[str, Pairing]:
    """Only for the draws where the guess may have been wrong."""
    found = {}
    for site, theirs in lead[0].draws.items():
        own = [report.draws[site] for report in candidate if site in report.draws]
        is_rare = theirs.turns < _ROUTINE_SHARE * len(lead[0].steps)
        if own and theirs.kind != "permutation" and (pairing := _pairing(theirs, own, is_rare, has_loader)) is not None:
            found[site] = pairing
    loops = {site.partition(":")[0] for site, pairing in found.items() if pairing == "rows"}
    for site in {site for report in (*lead, *candidate) for site in report.draws if site.partition(":")[0] in loops}:
        sites = [report.draws[site] for report in (*lead, *candidate) if site in report.draws]
        counts = {calls for one in sites for _, calls in one.calls}
        # As where a row is erased with some probability, at a place that is drawn until it fits.
        if found.get(site) != "rows" and sites[0].kind not in ("dropout", "permutation") and len(counts) > 1:
            found[site] = "in rows"
    return found


def _pairing(theirs: DrawSite, own: list[DrawSite], is_rare: bool, has_loader: bool) -> Pairing | None:
    shapes = [theirs.shapes, [shape for site in own for shape in site.shapes]]
    every = shapes[0] + shapes[1]
    if not all(shapes):
        return None
    is_dropout = theirs.kind == "dropout"
    if is_rare and not theirs.with_gradients and not (has_loader and all(_is_exact(shape) for shape in every)):
        return "flat"
    if not is_dropout and _loops_over_rows([theirs, *own]):
        return "rows"
    forms = [{tuple(shape[2:]) for shape in side} for side in shapes]
    if len({shape[0] for shape in every}) > 1 and len(forms[0] | forms[1]) == 1:
        return "shared" if any(shape[1] >= 0 for shape in every) else None
    if all(shape[1] < 0 for shape in every) and forms[0] == forms[1]:
        return None
    for axis in range(min(len(shape) for shape in every) - 2):
        if all(shape[2 + axis] == shape[0] for shape in every):
            rest = [{(*shape[2 : 2 + axis], *shape[3 + axis :]) for shape in side} for side in shapes]
            if any(shape[1] != axis for shape in every):
                return axis
            # Rows that are padded to other lengths only pair up if the padding is at their ends.
            return "flat" if is_dropout and len(rest[0] | rest[1]) > 1 else None
    chooses_rows = theirs.kind == "choice" and not (has_loader or theirs.in_module) and theirs.with_gradients
    return "own" if chooses_rows else "flat"


def _is_exact(shape: list[int]) -> bool:
    return shape[1] >= 0 and shape[2 + shape[1]] == shape[0]


def _loops_over_rows(sites: list[DrawSite]) -> bool:
    counts = [(samples, calls) for site in sites for samples, calls in site.calls if samples]
    each = [calls / samples for samples, calls in counts]
    return len({samples for samples, _ in counts}) > 1 and len(set(each)) == 1 and statistics.mode(each).is_integer()
