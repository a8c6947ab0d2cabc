"""Replays an observed run against itself, and keeps as much of that as a pin has room for."""

import contextlib
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.replay import Pinning, Report
from samerun._core.secrets import Secrets
from samerun._core.shelf import Shelf
from samerun._driver.compare.trial import Trial
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pairing.paired_steps import changes_since
from samerun._driver.pairing.plan import Plan, Unproven, make_plan
from samerun._driver.pairing.room import Room, room_for
from samerun._driver.pins import condensing
from samerun._driver.pins.file import LARGEST, Pin, encode
from samerun._driver.records.run import Run
from samerun._driver.replay.experiment import Experiment, Order, pairings

_WIDTHS = (8, 4, 2)
_KEPT_FOR_TRACES = 35_000
_BYTES_OF_A_SAMPLE = 24
_BYTES_OF_A_TURN = 80
_TRACED_TURNS = 2
_MOST_TRIES = 4


@dataclasses.dataclass(frozen=True)
class _Room(Room):
    """An estimate of the file's bytes. The replay takes half of what is `free`."""

    width: int = 0
    each_turn: int = 0

    def needed(self, turns: int) -> int:
        return 4 * (self.width + 3) * len(self.sizes) + turns * self.each_turn

    @property
    def cheap_turns(self) -> int:
        """Some is left for the turns at which the run changes."""
        return int(max(0.7 * self.free / 2 - self.needed(0), 0) // self.each_turn)


def _room(run: Run, budget: float) -> _Room:
    whole, stream = room_for(run, 0, may_fold=True), run.first
    moving = len(whole.trained) * 2 + sum(weight.buffer for weight in stream.weights.values())
    samples = stream.steps[0].batch * run.width
    for width in _WIDTHS:
        each_turn = 4 * (width + 1) * moving + 3 * len(whole.trained) + samples * _BYTES_OF_A_SAMPLE + _BYTES_OF_A_TURN
        room = _Room(int(2 * budget), True, whole.sizes, whole.trained, width, each_turn)
        if room.cheap_turns > stream.status.steps:
            break
    return room


class _AgainstItself(Experiment):
    def __init__(self, workspace: Workspace, setup: Setup, plan: Plan, room: _Room) -> None:
        super().__init__(workspace, setup, setup, plan, room)
        self.changes.update(pin=Pinning(room.width), substitute=True)
        self._secrets = Secrets([str(setup.command)])

    def _run(self, orders: Sequence[Order], doing: str) -> list[list[Report]]:
        sides = super()._run(orders, doing)
        for report in (report for side in sides for report in side):
            condensing.veil(report, self._secrets)
        return sides

    def _may_copy(self, trial: Trial) -> bool:
        return False

    def settled(self) -> Trial:
        """No later check can run the lead again, so its noise is paired now as far as one side can show."""
        trial, known = self.whole("the recipe, step by step"), self.changes.get("pairings", {})
        learnt = pairings(trial.lead, trial.lead, bool(trial.instructions.deals[0][0].loops))
        safe = {site: how for site, how in learnt.items() if how not in ("flat", "own") or " without gradients" in site}
        if safe.keys() - known.keys():
            self.changes["pairings"] = safe | known
            trial = self.whole("pairing the noise")
        return trial

    def traces(self, trial: Trial) -> dict[int, list[Report]]:
        """The first turns, those at which the run first changes, and a late one: most causes last once they begin."""
        plan = self.plan
        dense = [turn.number for turn in trial.turns if turn.number < plan.reach.ranges[0][1]]
        changes = changes_since((plan.reference, plan.reference), plan.reach, _TRACED_TURNS)
        later = [turn for turn in changes if turn in dense][:_TRACED_TURNS]
        turns = list(dict.fromkeys([*dense[:_TRACED_TURNS], *dense[-2:-1], *later]))
        told = (self._told(0, self.plan, {"ranges": [(0, turn + 1)], "traced_turn": turn}) for turn in turns)
        with contextlib.suppress(Unproven):
            return dict(zip(turns, self._run([self._order(0, one) for one in told], "tracing some steps"), strict=True))
        return {}

    def fill_in(self, pin: Pin, trial: Trial) -> None:
        pin.ranges, pin.fewest, pin.skims = (
            self.plan.reach.ranges,
            self.plan.fewest,
            self._order(0, trial.instructions).skims,
        )
        pin.width, pin.smooth, pin.pairings = (
            self.changes["pin"].width,
            trial.instructions.smooth,
            trial.instructions.pairings,
        )
        pin.reported = condensing.reported_in(trial)
        pin.lead, pin.nudged = condensing.reports_of(trial, pin.reported)
        pin.shelved, pin.indices = {}, {}
        trained = {sample for report in trial.lead for step in report.steps for sample in step.ids}
        with contextlib.closing(Shelf(trial.instructions.store, reads_others=True)) as shelf:
            for name in shelf:
                content, (loader, _, sample) = shelf.get(name) or b"", name.rpartition(" ")
                if not name.startswith("index "):
                    pin.shelved[name] = content
                elif int(sample) in trained:
                    ids, indices = pin.indices.setdefault(loader, ([], []))
                    ids.append(int(sample))
                    indices.append(int(content))


def made(workspace: Workspace, setup: Setup, pin: Pin) -> bytes:
    """The content of the file. `pin` has the run's record."""
    run, size = pin.run(Path()), len(encode(pin))
    budget, turns = float(LARGEST - size - _KEPT_FOR_TRACES), math.inf
    try:
        for _ in range(_MOST_TRIES):
            room = _room(run, budget)
            plan = dataclasses.replace(make_plan(run, run, workspace.settings.replay_steps, room), is_pinned=True)
            if plan.turns == turns and room.width == pin.width:
                break
            experiment, turns = _AgainstItself(workspace, setup, plan.dealt("plain"), room), plan.turns
            experiment.fill_in(pin, trial := experiment.settled())
            _drop_long_subsets(pin)
            recorded, size = len(encode(pin.record)), len(encode(condensing.without_folders(pin)))
            if size <= LARGEST:
                return _with_traces(pin, experiment.traces(trial))
            budget = (
                min(budget, room.needed(turns) / 0.7)
                * max(LARGEST - _KEPT_FOR_TRACES - recorded, 0)
                / (size - recorded)
            )
    except Unproven as obstacle:
        trace = "".join(f"\n{failure}" for failure in workspace.own_failures[-1:])
        raise SamerunError(f"No pin was written, since the recipe could not be replayed: {obstacle}.{trace}") from None
    raise SamerunError(
        f"No pin was written: with only {turns} steps it would take {size / 1000:.0f} kB, and a pin is at most "
        f"{LARGEST // 1000} kB. Pin the recipe with a smaller batch, on fewer processes, or with --shrink."
    )


def _drop_long_subsets(pin: Pin) -> None:
    passes = [one for report in pin.lead for one in report.sampled]
    if len(encode([one.subset for one in passes])) > LARGEST / 5:
        pin.doubts["data"] = "the pin has no room for the indices of the `Subset` that is trained on"
        for report in pin.lead:
            report.sampled = []


def _with_traces(pin: Pin, traced: dict[int, list[Report]]) -> bytes:
    """They get the room that is left: the first turn's first, and outer modules first."""
    deepest = max((one.module.count(".") + 1 for side in traced.values() for r in side for one in r.traced), default=0)
    shallower = ((1, depth) for depth in range(deepest, -1, -1))
    for turns, depth in [*((turns, deepest) for turns in range(len(traced), 1, -1)), *shallower, (0, 0)]:
        kept = list(traced.items())[:turns]
        pin.traces = {turn: [condensing.trace_of(report, depth) for report in side] for turn, side in kept}
        if len(content := encode(condensing.without_folders(pin))) <= LARGEST:
            break
    return content
