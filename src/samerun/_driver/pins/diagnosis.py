"""A step that differs from a pin's is only a fault where nothing that the pin lacks could excuse it."""

from samerun._driver.evidence.gradients import constant_scale
from samerun._driver.pairing.plan import Unproven
from samerun._driver.pins import supplying
from samerun._driver.pins.following import AS_PINNED
from samerun._driver.records.replayed import Gap
from samerun._driver.replay.diagnosis import Diagnosis, Remedy


class PinnedDiagnosis(Diagnosis):
    def run(self) -> Remedy | None:
        if supplying.has_other_samples(self.traced, self.turn):
            raise Unproven(f"step {self.turn + 1:,} has other samples than the pin's, which holds none to give it")
        remedy, found = super().run(), self.found
        # Where the model's outputs agree, both sides had the same inputs and noise, however the batch was divided.
        is_behind_the_outputs = found.loss_factors or (found.parting and found.parting.direction == "backward")
        is_certain = (
            constant_scale(found)
            or any(gap.confirmed or gap.topic != "draw" for gap in self._obvious())
            or any(gap.confirmed for gap in found.causes)
        )
        if not (self.plan.same_layout or is_behind_the_outputs or is_certain):
            found.causes, found.parting, found.moved_by_redealing = [], None, None
            raise Unproven(
                f"step {self.turn + 1:,} differs, perhaps only by how its samples fall into batches; {AS_PINNED}"
            )
        # The step that the pin has traced need not be the first that differs.
        for gap in found.causes:
            gap.step = self.whole.differing[0].index if gap.step == self.turn else gap.step
        return remedy

    def _lone_call(self, *phases: str) -> list[Gap]:
        return super()._lone_call(*phases) if self.traced.lead[0].calls else []

    def _rule_out_the_noise(self) -> None:
        """Batches that are divided alike get their noise alike."""
        if not self.plan.same_layout:
            super()._rule_out_the_noise()
