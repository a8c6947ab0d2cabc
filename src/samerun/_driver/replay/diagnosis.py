"""Finds why a traced step's gradients differ, and how to neutralise that cause so that the rest can be compared."""

import dataclasses
import math
import re
import statistics
from typing import Any

import numpy as np

from samerun._core.replay import Call, Input, Report
from samerun._driver.compare import accumulation, data, noise, optimizer, parameters, short, state
from samerun._driver.compare.localisation import localise, location
from samerun._driver.compare.trial import Trial
from samerun._driver.evidence.gradients import constant_scale, scale_of
from samerun._driver.pairing.plan import Plan, Unproven
from samerun._driver.records.replayed import Gap, Parting, Replay, ReplayedStep, Topic, relative
from samerun._driver.replay import constants
from samerun._driver.replay.alignment import Alignment
from samerun._driver.replay.constants import Constant
from samerun._driver.replay.experiment import Experiment

_MOST_AMENDED = 16
_MOST_SHOWN = 3
_WRITING = re.compile(r"\w+[^_]_|__(set|i(add|sub|mul|div|truediv))__")
_TOPICS: dict[str, Topic] = {"inputs": "input", "model": "model", "loss": "loss", "after": "loss"}


@dataclasses.dataclass
class Remedy:
    """For the trials that follow."""

    plan: Plan | None = None
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Otherwise the replay had not yet made the sides the same experiment.
    is_a_cause: bool = True


class Diagnosis:
    """Fills in `found`, which has the steps of the `whole` trial, from the one that traced its first difference."""

    def __init__(self, experiment: Experiment, found: Replay, whole: Trial, traced: Trial) -> None:
        self.experiment, self.found, self.whole, self.traced = experiment, found, whole, traced
        assert traced.instructions.traced_turn is not None
        self.turn, self.plan = traced.instructions.traced_turn, traced.plan
        self.step: ReplayedStep = next(step for step in traced.steps if step.index == self.turn)

    def run(self) -> Remedy | None:
        found, traced = self.found, self.traced
        self._find_the_loss()
        found.rescaled = _clipping_factors(traced.candidate)
        if causes := self._obvious():
            found.causes = causes
            return None
        if doubt := next((doubt for report in (*traced.lead, *traced.candidate) for doubt in report.doubts), None):
            raise Unproven(doubt)
        alignment = self.experiment.aligned(traced.lead, traced.candidate)
        if alignment.contradicted:
            return self._in_the_inputs(alignment)
        if alignment.unconfirmed:
            raise Unproven(alignment.unconfirmed)
        if lost := accumulation.lost_micro_batches(traced.lead, traced.candidate, self.turn):
            found.causes = lost
            return None
        self.localise(alignment)
        if found.moved_by_redealing and not self.plan.same_layout and found.repetition == 1:
            return Remedy(self.plan.dealt("uniform"))
        if found.repetition != 1 and not constant_scale(found):
            return None
        if remedy := self._by_constants() or self._by_scale():
            return remedy
        self._without_a_remedy()
        return None

    def _find_the_loss(self) -> None:
        found, own = self.found, self.traced.candidate[0]
        found.loss_at = location(own.loss_at, own.loss_in)
        found.loss_scaled_at = location(own.loss_scaled_at, own.loss_scaled_in)
        found.handled_by_the_user = any(map(_may_change_the_gradient, (c for c in own.calls if c.at != own.loss_at)))

    def _obvious(self) -> list[Gap]:
        """Gaps that have been seen for themselves, and that the candidate could not be spared."""
        whole, turn = self.whole, self.turn
        held = [gap for gap in optimizer.holdings(whole) if (gap.step or 0) <= turn]
        tied = [Gap("ties", "", "", "", turn)] if whole.facts("ties", lambda fact: fact.turn <= turn) else []
        # A teacher runs before the first forward pass that trains, and so before it is given the reference's values.
        kinds = ["weight", "buffer"] if self.plan.same_layout else ["weight"]
        used = [(rank, one) for rank, one in state.moved(whole, *kinds) if one.turn == turn]
        stale = [state.movement(used)] if used and self._has_a_teacher() else []
        for fact in self.traced.facts("gradients", lambda fact: fact.turn == turn):
            return [Gap("optimizer", "this step's gradients are", fact.own[0], fact.theirs[0], turn, fact.at)]
        return held or tied or noise.lacking_dropout(whole, turn) or optimizer.blocking(whole, turn) or stale

    def _has_a_teacher(self) -> bool:
        calls = self.whole.lead[0].model_calls.values()
        return any(not call.trains and call.varied >= len(self.whole.steps) / 4 for call in calls)

    def _in_the_inputs(self, alignment: Alignment) -> Remedy | None:
        assert alignment.differing is not None
        theirs, own = alignment.differing
        self.found.parting = Parting("inputs", "", "inputs", math.inf, called_at=location(own[0].at))
        if remedy := self._by_constants():
            return remedy
        is_alike = self.plan.same_layout and parameters.drew_alike(self.traced)
        if self.plan.substitute and not (is_alike or data.was_substituted(self.traced)):
            raise Unproven("the sides select other rows, in a way that cannot be followed; use a `DataLoader`")
        if not self.plan.same_layout:
            if paired := self._in_pairs():
                return Remedy(paired, is_a_cause=False)
            if _permutes_rows(self.traced):
                raise Unproven(f"{alignment.contradicted}, through a permutation of its rows that cannot be made alike")
            uniform = self.plan.dealt("uniform")
            if self.turn in uniform.still:
                raise Unproven(str(alignment.contradicted))
            again = self.experiment.until(
                self.turn, "the same few samples in every batch", uniform, traced_turn=self.turn
            )
            if not self.experiment.aligned(again.lead, again.candidate).contradicted and not self._draws():
                self._rule_out_the_noise()
                self.found.moved_by_redealing = relative(self.step.gradients)
                return Remedy(uniform)
        at = location(own[0].at)
        gap = Gap(
            "input", "from the same samples, the model's input has", _described(own), _described(theirs), self.turn, at
        )
        self.found.causes = self._draws() or self._loose_state() or self._lone_call("inputs") or [gap]
        if self.found.causes == [gap]:
            self._rule_out_the_noise()
        return None

    def _in_pairs(self) -> Plan | None:
        """Mixup pairs a sample with a random other, which is a draw like any other. A statistic of the batch is not."""
        if (paired := self.plan.in_pairs()) is None:
            return None
        again = self.experiment.until(self.turn, "the same pairs of samples", paired, traced_turn=self.turn)
        return None if self.experiment.aligned(again.lead, again.candidate).contradicted else paired

    def localise(self, alignment: Alignment) -> None:
        found, traced = self.found, self.traced
        self._find_the_loss()
        if not (alignment.placed or alignment.ragged):
            return
        floor = relative(self.step.gradients, "floor")
        found.parting, factors = localise(traced.lead, traced.candidate, floor, alignment.ragged)
        found.loss_factors = [factors] if factors else None
        if not self.plan.is_split[1] or not (found.parting or factors) or self.plan.dealing == "uniform":
            return
        if self.plan.paired:
            self._by_uniform_batches()
        else:
            self._deal_again()

    def _deal_again(self) -> None:
        found, traced = self.found, self.traced
        other = self.plan.dealt("plain" if self.plan.dealing == "redealt" else "redealt")
        deals = other.deals[1]
        try:
            redealt = self.experiment.candidate_again(
                "dealing the same samples to other ranks", deals=deals, substitute=traced.instructions.substitute
            )
        except Unproven:
            return
        alignment = self.experiment.aligned(traced.lead, redealt.candidate)
        before, after = traced.candidate[0].sketch, redealt.candidate[0].sketch
        aligned = (alignment.placed or alignment.ragged) and not alignment.contradicted
        if aligned and len(before) == len(after) and any(before):
            moved = math.dist(before, after) / math.hypot(*before)
            found.moved_by_redealing = (
                moved if moved > max(10 * relative(self.step.gradients, "tolerance"), 1e-4) else 0.0
            )

    def _by_uniform_batches(self) -> None:
        """Pairs cannot be dealt to other ranks. But what depends on the deal goes when all batches hold the same."""
        if scale_of(self.step) is not None:
            self.found.moved_by_redealing = 0.0
            return
        again = self.experiment.until(self.turn, "the same few samples in every batch", self.plan.dealt("uniform"))
        if step := next((step for step in again.steps if step.index == self.turn), None):
            is_gone = not step.gradients_differ or scale_of(step) is not None
            self.found.moved_by_redealing = relative(self.step.gradients) if is_gone else 0.0

    def _constants(self) -> list[Constant]:
        return constants.differing(self.traced.lead, self.traced.candidate, self.plan.same_layout)

    def _by_constants(self) -> Remedy | None:
        """Gives the candidate the reference's constants. They are the cause if the step then agrees."""
        pairs = [pair for pair in self._constants() if pair.amendment and pair.call.phase != "after"]
        return self._amend(pairs[:_MOST_AMENDED], 0.5) or self.by_targets()

    def by_targets(self) -> Remedy | None:
        """The same for what is worked out without gradients before the step, as discounted returns are."""
        pairs = [pair for pair in self._constants() if pair.amendment and pair.call.phase == "after"]
        return self._amend(pairs[:_MOST_AMENDED], 0.01) if self.plan.same_layout else None

    def _amend(self, pairs: list[Constant], most_left: float) -> Remedy | None:
        if not pairs:
            return None
        amended = [*self.traced.instructions.amended, *(pair.amendment for pair in pairs)]
        if self.experiment.last is not self.traced:
            return None
        try:
            again = self.experiment.candidate_again("with the reference's constants", amended=amended, traced_turn=None)
        except Unproven:
            return None
        step = next((step for step in again.steps if step.index == self.turn), None)
        if step is None or (
            step.gradients_differ and not relative(step.gradients) < most_left * relative(self.step.gradients)
        ):
            return None
        # A factor of the whole loss has a name of its own.
        if all(pair.call.phase == "loss" for pair in pairs) and constant_scale(self.found):
            return None
        gaps = {gap.at or gap.what: gap for gap in map(self._gap, pairs[::-1])}
        confirmed = not step.gradients_differ and len(gaps) <= _MOST_SHOWN
        self.found.causes = [dataclasses.replace(gap, confirmed=confirmed) for gap in reversed(gaps.values())][
            :_MOST_SHOWN
        ]
        return Remedy(changes={"amended": amended})

    def _gap(self, pair: Constant) -> Gap:
        call = pair.call
        topic = "draw" if call.on_noise else _TOPICS.get(call.phase, "optimizer")
        return pair.gap(topic, self.turn, f"in {short(call.module)}" if call.module.partition("/")[2] else "")

    def _by_scale(self) -> Remedy | None:
        found = self.found
        if (scale := constant_scale(found)) is None:
            return None
        is_whole = all(tensor.is_multiple(scale[1][0].ratio) for tensor in self.step.gradients)
        if is_whole and len(self.whole.differing) == len(self.whole.steps):
            return Remedy(changes={"loss_factor": self.traced.instructions.loss_factor / _tidy(scale[0])})
        return None

    def _without_a_remedy(self) -> None:
        found, parting = self.found, self.found.parting
        if (found.loss_factors and found.moved_by_redealing != 0) or constant_scale(found) or found.rescaled:
            return
        phases = {"forward": ["model"], "backward": [] if parting and parting.module else ["loss"]}
        wanted = phases[parting.direction] if parting else ["loss", "gradients"]
        found.causes = self._draws() or self._loose_state() or self._other_layer() or self._lone_call(*wanted)
        if not found.causes:
            self._rule_out_the_noise()
        if not found.causes and wanted == ["loss"] and not found.moved_by_redealing:
            found.causes = [self._other_loss()]
        elif not (found.causes or parting or found.moved_by_redealing):
            found.causes = self._changing_factor()

    def _losses(self) -> list[float]:
        _, *sides = next(turn for turn in self.traced.turns if turn.number == self.turn)
        return [statistics.fmean(step.loss or 0.0 for step in side) for side in sides]

    def _changing_factor(self) -> list[Gap]:
        """The loss and its whole gradient are off by one factor, which is another in the next steps."""
        (theirs, own), scale = self._losses(), scale_of(self.step)
        if scale is None or not math.isclose(own, scale[0] * theirs, rel_tol=1e-3):
            return []
        what = "the loss is scaled by a factor that changes from step to step: from the same outputs, it is"
        return [Gap("loss", what, f"{own:.5g}", f"{theirs:.5g}", self.turn, self.found.loss_at)]

    def _other_loss(self) -> Gap:
        theirs, own = self._losses()
        if math.isclose(own, theirs, rel_tol=1e-4):
            states = f"off by {relative(self.step.gradients):.2g} (relative)", "as expected"
            return Gap("loss", "from the same outputs, the loss's gradient is", *states, self.turn, self.found.loss_at)
        return Gap(
            "loss", "from the same outputs, the loss is", f"{own:.5g}", f"{theirs:.5g}", self.turn, self.found.loss_at
        )

    def _draws(self) -> list[Gap]:
        return noise.other_draws(self.whole, self.turn)

    def _loose_state(self) -> list[Gap]:
        """A tensor of the script's own that was the reference's while the steps agreed, and that the step then uses."""
        agreed = [step for step in self.traced.steps if step.index < self.turn]
        loose = [(rank, one) for rank, one in state.moved(self.traced, "loose") if (one.turn, rank) == (self.turn, 0)]
        return [state.movement(loose[:1])] if agreed and len(loose) == 1 and self.plan.same_layout else []

    def _other_layer(self) -> list[Gap]:
        kinds = {traced.key: traced.kind for traced in self.traced.lead[0].traced}
        for traced in self.traced.candidate[0].traced:
            # A sharded module's class is made from its own.
            if not traced.kind.endswith(kinds.get(traced.key, traced.kind)) and traced.module:
                what, at = f"`{traced.module}` is", location(traced.built_at, traced.inside)
                return [Gap("model", what, traced.kind, kinds[traced.key], self.turn, at)]
        return []

    def _lone_call(self, *phases: str) -> list[Gap]:
        """Ranks reduce and count in ways that one process does not, so a call that one side lacks is only a hint."""
        parting = self.found.parting
        pairs = [pair for pair in self._constants() if pair.call.phase in phases]
        if parting and parting.direction == "forward":
            pairs = [pair for pair in pairs if _is_near(pair.call.module.partition("/")[2], parting.module)]
        elif not self.plan.same_layout:
            pairs = [pair for pair in pairs if pair.own and pair.theirs]
        return [self._gap(pair) for pair in pairs[:1]]

    def _rule_out_the_noise(self) -> None:
        if any(
            "keyed by sample" in item and "augmentation" not in item for item in self.traced.candidate[0].neutralised
        ):
            flat = self.experiment.until(self.turn, "ruling out the noise", flat_noise=True)
            if all(step.index != self.turn for step in flat.differing):
                raise Unproven("the steps agree only when all samples get one noise, so the noise could not be paired")


def _may_change_the_gradient(call: Call) -> bool:
    """After a backward pass only a write can. The next micro-batch is collated then, too."""
    return call.phase == "loss" or (call.phase == "gradients" and _WRITING.fullmatch(call.name) is not None)


def _permutes_rows(trial: Trial) -> bool:
    """That cannot be the same draw for batches of other sizes."""
    for site, theirs in trial.lead[0].draws.items():
        own = trial.candidate[0].draws.get(site)
        lengths = [{shape[0] for shape in side.shapes if shape[2:] == shape[:1]} for side in (theirs, own) if side]
        if theirs.kind == "permutation" and len(lengths) == 2 and all(lengths) and lengths[0] != lengths[1]:
            return True
    return False


def _is_near(caller: str, parted: str) -> bool:
    """A call changes the output of its own module, and of those that this calls later."""
    return (
        not caller
        or parted == caller
        or parted.startswith(f"{caller}.")
        or caller.startswith(f"{parted}.")
        or not parted
    )


def _tidy(ratio: float) -> float:
    """A ratio that was measured through rounding is most often a whole number, or one over it."""
    factor = max(ratio, 1 / ratio)
    nearest = round(factor) if math.isclose(factor, round(factor), rel_tol=1e-4) else factor
    return nearest if ratio > 1 else 1 / nearest


def _described(inputs: list[Input]) -> str:
    arrays = [np.load(given.file) for given in inputs]
    values = np.concatenate([array.reshape(-1) for array in arrays]).astype(np.float64)
    return f"mean {values.mean():.3g} and deviation {values.std():.3g}"


def _clipping_factors(reports: list[Report]) -> list[float] | None:
    """Only where the ranks that changed their gradient all brought it to one norm, as clipping does."""
    norms = [report.local_norms for report in reports]
    if not all(len(pair) == 2 and pair[0] for pair in norms):
        return None
    changed = [after for before, after in norms if not math.isclose(before, after, rel_tol=1e-4)]
    return [after / before for before, after in norms] if changed and max(changed) < 1.001 * min(changed) else None
