"""Leaves out backward passes, clipping and the optimizer's arithmetic while skimming."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun.inject.intercept import Call, Layer, intercept
from samerun.loop import models
from samerun.loop.batches import feed
from samerun.probe import evaluation
from samerun.skim.session import Session


class _Backwards:
    """Scripts reduce, scale and log their gradients, so there are some: zeros."""

    def __init__(self) -> None:
        held = [held.tensor for model in models.known_models() for held in model.tensors() if held.is_parameter]
        self.gradients = [(tensor, torch.zeros_like(tensor)) for tensor in held if tensor.requires_grad]
        for tensor, gradient in self.gradients:
            tensor.grad = gradient

    def __call__(self, call: Call, /, *args: Any, **kwargs: Any) -> None:
        if any(source.queue for source in feed().passes):
            feed().backward()
        evaluation.close_window()
        for tensor, gradient in self.gradients:
            if tensor.grad is None:
                tensor.grad = gradient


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


def _hook_step(call: Call, step: Call, /) -> Call:
    hooked: Call = call(step)

    @functools.wraps(hooked)
    def skimmed(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if (session := Session.current) is None:
            return hooked(optimizer, *args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        loss = closure() if callable(closure) else None
        session.step_begins(optimizer)
        session.stepping(optimizer)
        session.step(optimizer)
        return loss

    return skimmed


def install() -> None:
    """An optimizer class is hooked once, when its first instance is built."""
    intercept("torch.optim:Optimizer.profile_hook_step", Layer.SKIM, _hook_step)


def take_over(session: Session) -> None:
    intercept("torch.autograd:backward", Layer.SKIM, _Backwards())
    intercept("torch.autograd:grad", Layer.SKIM, _no_gradients)
    intercept("torch.optim:Optimizer.zero_grad", Layer.SKIM, _nothing)
    intercept("torch.nn:Module.zero_grad", Layer.SKIM, _nothing)
    intercept("torch.nn.utils.clip_grad:clip_grad_norm_", Layer.SKIM, _no_norm)
    intercept("torch.nn.utils.clip_grad:_get_total_norm", Layer.SKIM, _no_norm)
    intercept("torch.nn.utils.clip_grad:_clip_grads_with_norm_", Layer.SKIM, _nothing)
    intercept("torch.nn.utils.clip_grad:clip_grad_value_", Layer.SKIM, _nothing)
    intercept("importlib.util:find_spec", Layer.SKIM, _Missing())
