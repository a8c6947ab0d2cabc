"""Leaves out backward passes, clipping and the optimizer's arithmetic while skimming."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models, steps
from samerun._agent.loop.batches import feed
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import Signal, position
from samerun._agent.recorder import evaluation, signatures
from samerun._agent.recorder.recording import is_checking
from samerun._agent.skim.session import Session

_used: ByIdentity[bool] = ByIdentity()

# After every listener of `step_counted`.
real_step_returned: Signal[[Optimizer]] = Signal()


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


class _Backwards:
    def __init__(self, session: Session) -> None:
        self.session, self.zeros = session, Zeros(session)

    def __call__(self, call: Call, /, *args: Any, **kwargs: Any) -> None:
        fed = feed()
        loose_batches = fed.loose_batches
        if any(source.queue for source in fed.passes):
            fed.backward()
        if self.session.has_loose_batch:
            fed.loose_batches, self.session.has_loose_batch = loose_batches + 1, False
        evaluation.close_window()
        self.zeros.fill()


def _nothing(call: Call, /, *args: Any, **kwargs: Any) -> None:
    return None


def _no_norm(call: Call, /, *args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros(())


def _no_gradients(call: Call, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    return tuple(tensor * 0 for tensor in ([inputs] if isinstance(inputs, Tensor) else inputs))


class _Missing:
    """Accelerate searches the whole path for an optional package in every step, which is half of a skimmed one."""

    def __init__(self) -> None:
        self.names: set[tuple[str, ...]] = set()

    def __call__(self, call: Call, /, name: str, package: str | None = None) -> Any:
        key = name, package or "", *sys.path
        if key not in self.names and (found := call(name, package)) is not None:
            return found
        self.names.add(key)
        return None


def _real_step(step: Call, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not real_step_returned.listeners:
        return step(optimizer, *args, **kwargs)
    before, is_outermost = position().steps, not position().stepping
    result = step(optimizer, *args, **kwargs)
    if is_outermost and position().steps > before:
        real_step_returned(optimizer)
    return result


def _hook_step(call: Call, step: Call, /) -> Call:
    hooked: Call = call(step)

    @functools.wraps(hooked)
    def skimmed(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if (session := Session.current) is None or not session.skips_updates:
            return _real_step(hooked, optimizer, args, kwargs)
        closure = args[0] if args else kwargs.get("closure")
        loss = closure() if callable(closure) else None
        if is_checking():
            signatures.skimmed_step(optimizer)
        session.step_begins(optimizer)
        session.stepping(optimizer)
        session.step(optimizer)
        return loss

    return skimmed


def install() -> None:
    """An optimizer class is hooked once, when its first instance is built."""
    intercept("torch.optim:Optimizer.profile_hook_step", Layer.SKIM, _hook_step)


def take_over(session: Session) -> None:
    session.fell_asleep.connect(signatures.skimming_begins)
    session.replace("torch.autograd:backward", _Backwards(session))
    session.replace("torch.autograd:grad", _no_gradients)
    session.replace("torch.optim:Optimizer.zero_grad", _nothing)
    session.replace("torch.nn:Module.zero_grad", _nothing)
    session.replace("torch.nn.utils.clip_grad:clip_grad_norm_", _no_norm)
    session.replace("torch.nn.utils.clip_grad:_get_total_norm", _no_norm)
    session.replace("torch.nn.utils.clip_grad:_clip_grads_with_norm_", _nothing)
    session.replace("torch.nn.utils.clip_grad:clip_grad_value_", _nothing)
    session.replace("importlib.util:find_spec", _Missing())
