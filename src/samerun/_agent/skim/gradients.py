"""Scripts reduce, scale and log their gradients, so while skimming there are some: zeros."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun._agent.loop import models, steps
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.skim.session import Session

_used: ByIdentity[bool] = ByIdentity()


def note_used(optimizer: Optimizer) -> None:
    for tensor in steps.parameters_of(optimizer):
        if tensor.grad is not None and tensor not in _used:
            _used[tensor] = True


class Zeros:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._pairs: list[tuple[Tensor, Tensor]] = []
        session.fell_asleep.connect(self._hand_out)
        session.woke.connect(self._clean)

    def fill(self) -> None:
        for tensor, gradient in self._pairs:
            if tensor.grad is None:
                tensor.grad = gradient

    def _hand_out(self) -> None:
        held = [held.tensor for model in models.known_models() for held in model.tensors() if held.is_parameter]
        self._pairs = [(tensor, torch.zeros_like(tensor)) for tensor in held if tensor.requires_grad]
        for tensor, gradient in self._pairs:
            tensor.grad = gradient

    def _clean(self) -> None:
        """The script may still read the last step's gradients. A weight that never has one must not decay."""
        for tensor, _ in self._pairs:
            if tensor.grad is not None:
                tensor.grad = torch.zeros_like(tensor) if tensor in _used else None
        self._pairs = [pair for pair in self._pairs if pair[0] in _used and pair[0].requires_grad]
        steps.backward_ended.connect(self._fill_before_the_range)

    def _fill_before_the_range(self) -> None:
        """Between two optimizers' steps, a backward pass may end at an output that came from the cache."""
        if not self._session.skips_updates:
            self._pairs = []
            steps.backward_ended.release(self._fill_before_the_range)
        for tensor, _ in self._pairs:
            if tensor.grad is None:
                tensor.grad = torch.zeros_like(tensor)
