"""In the traced step, samples what each backward pass adds to the gradient, and what the optimizer then gets."""

import functools
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models, steps, zero
from samerun._agent.loop.signals import position
from samerun._agent.replay import saved_tensors, stage, weight_comparison
from samerun._core.replay import Contribution
from samerun._tensors.access import is_at_hand, strided, whole

_VALUES = 16

_hooks: list[RemovableHandle] = []


def _sample(gradient: Tensor) -> list[float]:
    values: list[float] = whole(strided(gradient, _VALUES)).real.tolist()
    return values


@stage.unwatched
def _arrives(values: dict[str, list[float]], name: str, gradient: Tensor | None) -> None:
    if gradient is not None and is_at_hand(gradient):
        # A shared layer that is checkpointed gets its gradient in several parts.
        new = _sample(gradient)
        values[name] = [sum(pair) for pair in zip(new, values[name], strict=True)] if name in values else new


@stage.unwatched
def _backward_begins() -> None:
    if stage.told.lead or not stage.is_traced():
        return
    at = stage.here()
    stage.report.contributions.append(added := Contribution(at, stage.inside(at)))
    named: dict[int, tuple[str, Tensor]] = {}
    for model in models.known_models():
        for held in model.tensors():
            # Not `held.tensor`, which stands in for a parameter that ZeRO has flattened.
            tensor = dict(held.module._parameters.items()).get(held.name.rpartition(".")[2])
            if tensor is not None and tensor.requires_grad and is_at_hand(tensor):
                named.setdefault(id(tensor), (f"{model.key}/{held.name}", tensor))
    _hooks.extend(t.register_hook(functools.partial(_arrives, added.values, name)) for name, t in named.values())


def _backward_ended() -> None:
    while _hooks:
        _hooks.pop().remove()


def _zero_grad(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if stage.is_traced() and position().micro_batch and stage.report.contributions:
        last = stage.report.contributions[-1]
        last.at = stage.here()
        last.inside, last.is_zeroed = stage.inside(last.at), True
    return call(*args, **kwargs)


@stage.unwatched
def _gradients_ready(optimizer: Optimizer) -> None:
    if stage.is_traced():
        own = set(map(id, steps.trained_by(optimizer)))
        named = weight_comparison.parameters().items()
        gradients = {name: tensor.grad for name, tensor in named if id(tensor) in own and tensor.grad is not None}
        stage.report.stepped_with = {name: _sample(values) for name, values in saved_tensors.read(gradients)}
        stage.report.library_accumulates = zero.around(optimizer) is not None


def install() -> None:
    if stage.told.traced_turn is not None:
        steps.backward_begins.connect(_backward_begins)
        steps.backward_ended.connect(_backward_ended)
        steps.gradients_ready.connect(_gradients_ready)
        intercept("torch.optim:Optimizer.zero_grad", Layer.REPLAY, _zero_grad)
        intercept("torch.nn:Module.zero_grad", Layer.REPLAY, _zero_grad)
