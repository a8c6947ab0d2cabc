"""A step that differs from a pin's is only a fault where nothing that the pin lacks could excuse it."""

from samerun._driver.evidence.gradients import constant_scale
from samerun._driver.pairing.plan import Unproven
from samerun._driver.pins import supplying
from samerun._driver.pins.following import AS_PINNED, learnt_pairings
from samerun._driver.records.replayed import Gap
from samerun._driver.replay.diagnosis import Diagnosis, Remedy


class PinnedDiagnosis(Diagnosis):
    def run(self) -> Remedy | None:
        if supplying.has_other_samples(self.traced, self.turn):
            raise Unproven(f"step {self.turn + 1:,} has other samples than the pin's, which holds none to give it")
        remedy, found = super().run(), self.found
        # Where the model's outputs agree, both sides had the same inputs and noise, however the batch was divided.
        is_behind_the_outputs = found.loss_factors or (found.parting and found.parting.direction == "backward")
        is_named = constant_scale(found) or any(gap.confirmed for gap in found.causes) or self._obvious()
        if not (is_behind_the_outputs or is_named):
            self._rule_out_the_noise()
        # The step that the pin has traced need not be the first that differs.
        for gap in found.causes:
            gap.step = self.whole.differing[0].index if gap.step == self.turn else gap.step
        return remedy

    def _lone_call(self, *phases: str) -> list[Gap]:
        return super()._lone_call(*phases) if self.traced.lead[0].calls else []

    def _rule_out_the_noise(self) -> None:
        """And mixup and the like. Neither is the cause if the step stays as it is when samples change places."""
        found = self.found
        if self.plan.same_layout:
            return
        if found.moved_by_redealing is None and self.plan.is_split[1]:
            self._deal_again()
        if found.moved_by_redealing != 0 or learnt_pairings(self.whole)[1]:
            found.causes, found.parting, found.moved_by_redealing = [], None, None
            raise Unproven(
                f"step {self.turn + 1:,} differs, perhaps only by how samples or noise fall into batches; {AS_PINNED}"
            )
