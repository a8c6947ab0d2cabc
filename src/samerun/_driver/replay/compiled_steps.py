"""The replay runs compiled code eagerly. This compares a side's first compiled steps with its own eager ones."""

import dataclasses
import math
from typing import Any

from samerun._core.replay import Difference, ModuleOutput, Report
from samerun._driver.compare.localisation import location
from samerun._driver.compare.tolerance import LARGEST_FLIP
from samerun._driver.compare.trial import Trial
from samerun._driver.pairing.plan import Unproven
from samerun._driver.records.replayed import CompiledSteps, Parting
from samerun._driver.replay.experiment import NUDGE, Experiment, Order, run_passes

# Of a tensor's gradient, or a module's output. A compiler reorders sums, and has its own exponentials.
_SLACK = 3e-4
_WHOLE_SLACK = 1e-5
_MARGIN = 10

# By turn, then by tensor.
_Errors = dict[int, dict[str, Difference]]


def compare_compiled(experiment: Experiment, trial: Trial) -> list[CompiledSteps]:
    found = []
    for side, reports in ((1, trial.candidate), (0, trial.lead)):
        setup, run = experiment.setups[side], (trial.plan.reference, trial.plan.candidate)[side]
        if reports[0].compiled_at is None:
            continue
        found.append(outcome := CompiledSteps(setup.name, location(reports[0].compiled_at)))
        if not experiment.workspace.settings.compiled:
            outcome.obstacle = "that was turned off with --no-compiled"
        elif run.first.parallel("pipeline"):
            outcome.obstacle = "it is split into pipeline stages"
        elif setup.gpus or run.device == "xla":
            outcome.obstacle = f"it would be compiled for {'the CPU, and not for a GPU' if setup.gpus else 'XLA'}"
        else:
            try:
                _Comparison(experiment, side, reports[0]).fill_in(outcome)
            except Unproven as obstacle:
                outcome.obstacle = str(obstacle)
    return found


class _Comparison:
    def __init__(self, experiment: Experiment, side: int, replayed: Report) -> None:
        self._workspace, self._setup = experiment.workspace, experiment.setups[side]
        kept = {key: value for key, value in experiment.changes.items() if key == "folds"}
        told = experiment.plan.instructions(side)
        self._told = dataclasses.replace(told, ranges=[(0, experiment.plan.fewest)], seeds=[], still=[], **kept)
        self._drawing = {site.partition(":")[0] for site, draws in replayed.draws.items() if draws.in_module}

    def _run(self, doing: str, **changes: Any) -> list[Report]:
        if changes.get("lead"):
            self._told.store = str(self._workspace.new_folder("store"))
        told = dataclasses.replace(self._told, **{"alone": "eager", **changes})
        return run_passes(self._workspace, [Order(self._setup, told)], doing)[0]

    def fill_in(self, outcome: CompiledSteps) -> None:
        self._run(f"the {self._setup.name}'s eager steps", lead=True)
        compiled = self._run(f"the {self._setup.name}'s compiled steps", alone="compiled")
        if not (errors := _errors(compiled)) or compiled[0].starts:
            raise Unproven("its first steps could not be run twice from the same weights")
        outcome.steps = len(errors)
        if not _parted(errors, {}):
            return
        floors = _errors(self._run(f"the {self._setup.name}'s eager steps once more", perturbation=NUDGE))
        if any(_whole(floor) > LARGEST_FLIP / _MARGIN for floor in floors.values()):
            raise Unproven("its eager steps do not repeat themselves")
        if parted := _parted(errors, floors):
            turn, names = next(iter(parted.items()))
            outcome.step, outcome.error, outcome.names = turn, _whole(errors[turn]), names
            self._localise(outcome, turn)

    def _localise(self, outcome: CompiledSteps, turn: int) -> None:
        traced = {"traced_turn": turn, "ranges": [(0, turn + 1)]}
        self._run("tracing the compiled step", lead=True, **traced)
        outputs = self._run("tracing the compiled step", alone="compiled", **traced)[0].outputs
        outputs.sort(key=lambda output: output.order)
        first = next((one for one in outputs if not one.gap.error <= _SLACK * one.gap.reference), None)
        owners = {name.rpartition(".")[0] or f"{name.partition('/')[0]}/" for name in outcome.names}
        # The backward pass meets the last of them first.
        last = next((one for one in reversed(outputs) if one.gap.name in owners), None)
        if self._drawing and (not outputs or (first is not None and self._draws(first))):
            outcome.doubt = "its compiled and eager steps differ, perhaps only since they draw other random numbers"
        elif found := first or last:
            error = found.gap.error / (found.gap.reference or 1.0) if first else outcome.error
            path = found.gap.name.partition("/")[2]
            outcome.parting = Parting("forward" if first else "backward", path, found.kind, error, location(found.at))

    def _draws(self, output: ModuleOutput) -> bool:
        return output.gap.name in self._drawing or output.gap.name.partition("/")[2] in self._drawing


def _errors(reports: list[Report]) -> _Errors:
    found = {step.turn: {gap.name: gap for gap in step.gradients} for step in reports[0].steps}
    return {turn: gaps for turn, gaps in found.items() if 0 < _size(gaps) < math.inf}


def _size(gaps: dict[str, Difference]) -> float:
    return math.hypot(*(gap.reference for gap in gaps.values()))


def _whole(gaps: dict[str, Difference]) -> float:
    return math.hypot(*(gap.error for gap in gaps.values())) / _size(gaps)


def _parted(errors: _Errors, floors: _Errors) -> dict[int, list[str]]:
    """A small error in some of the steps may be a ReLU that rounding has tipped."""
    parted = {}
    for turn, gaps in errors.items():
        slack = _WHOLE_SLACK * _size(gaps)
        floor = {
            name: max(step[name].error for step in floors.values() if name in step) for name in floors.get(turn, ())
        }
        names = [
            n for n, gap in gaps.items() if not gap.error <= _SLACK * gap.reference + slack + _MARGIN * floor.get(n, 0)
        ]
        if names:
            parted[turn] = names
    alike = {turn: [other for other in errors if errors[other].keys() == errors[turn].keys()] for turn in parted}
    lasting = {turn for turn in parted if len(alike[turn]) > 1 and all(other in parted for other in alike[turn])}
    return {
        turn: names for turn, names in parted.items() if turn in lasting or not _whole(errors[turn]) <= LARGEST_FLIP
    }
