"""Describes the tensors that no optimizer holds, in the step after a checkpoint and the few that follow."""

from collections.abc import Callable

from torch import Tensor

from samerun._agent.frameworks import xla
from samerun._agent.loop import batches, state, steps
from samerun._agent.recorder import optimizers
from samerun._agent.recorder.recording import recorder
from samerun._agent.restart.influence import Influence
from samerun._core.record import schema
from samerun._tensors import fingerprints
from samerun._tensors.access import local, strided

_MOST_VALUES = 1 << 14
_MOST_SHOWN = 4


class Keeping:
    """Looks early in a step too: by the update, a buffer has moved with a batch that a restart need not repeat."""

    def __init__(self, follows_checkpoint: Callable[[], bool]) -> None:
        self._follows_checkpoint = follows_checkpoint
        self._looks: dict[str, dict[str, schema.Kept]] = {}
        self._influence: Influence | None = None
        batches.delivered.connect(lambda _: self._look_early("batch"))
        steps.forward_begins.connect(self._forward)
        steps.backward_begins.connect(lambda: self._look_early("backward"))

    def forget(self) -> None:
        """What was seen before a checkpoint was saved or loaded is not what the run goes on from."""
        self._looks = {}

    def follow_influence(self) -> None:
        self._influence = Influence(state.kept(optimizers.ids_of_held(), afresh=True))

    def describe(self) -> list[schema.Kept]:
        kept = state.kept(optimizers.ids_of_held(), afresh=True)
        described, following = _described(kept), state.follows_weights(kept)
        for one in kept:
            own = described[one.name]
            earlier = [look[one.name] for look in self._looks.values() if one.name in look]
            own.digests = [*(digest for seen in earlier for digest in seen.digests), *own.digests]
            own.shape, own.values = (earlier[0].shape, earlier[0].values) if earlier else (own.shape, own.values)
            own.follows_weights = one.name in following
            if self._influence is not None:
                own.reaches_loss, own.is_carried = self._influence.reaches_loss(one), self._influence.is_carried(one)
        self.forget()
        return list(described.values())

    def _forward(self, forward: steps.Forward) -> None:
        if forward.module.training:
            self._look_early("forward")

    def _look_early(self, when: str) -> None:
        # Without an optimizer, the model may still be in the making.
        if when not in self._looks and self._follows_checkpoint() and (held := optimizers.ids_of_held()):
            self._looks[when] = _described(state.kept(held, afresh=True))


def _described(kept: list[state.Kept]) -> dict[str, schema.Kept]:
    samples = [strided(local(one.tensor), _MOST_VALUES) for one in kept]
    xla.compute(samples)
    return {
        one.name: schema.Kept(
            one.name,
            one.kind,
            recorder().site(one.stack),
            list(one.tensor.shape),
            [fingerprints.of_tensor(sample)],
            _shown(sample),
        )
        for one, sample in zip(kept, samples, strict=True)
    }


def _shown(sample: Tensor) -> str:
    if not 0 < len(sample) <= _MOST_SHOWN:
        return ""
    text = ", ".join(f"{value:.6g}" for value in sample.tolist())
    return text if len(sample) == 1 else f"[{text}]"
