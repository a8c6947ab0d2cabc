"""Follows forward passes, backward passes and optimizer steps."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import flattened, scattering
from samerun._agent.loop.batches import feed
from samerun._agent.loop.models import Model, is_transparent, model_of
from samerun._agent.loop.signals import Signal, contained, position, thread
from samerun._agent.user_code import Stack, user_stack
from samerun._tensors.access import tensors_in


@dataclass
class Forward:
    """A call of a module that holds weights, made from outside any other."""

    module: nn.Module
    model: Model
    inputs: list[tuple[str, Tensor]]
    with_gradients: bool

    @functools.cached_property
    def stack(self) -> Stack:
        """Only valid while the call lasts."""
        return user_stack()


forward_begins: Signal[[Forward]] = Signal()
forward_ended: Signal[[Forward, Any]] = Signal()
wrapper_called: Signal[[nn.Module]] = Signal()
backward_begins: Signal[[]] = Signal()
# Inside a module's forward, as for an optimizer of its own. It is not counted.
inner_backward_begins: Signal[[]] = Signal()
backward_ended: Signal[[]] = Signal()
optimizer_built: Signal[[Optimizer]] = Signal()
# The gradients are final and the weights not yet changed. With a closure, this happens inside `step`.
gradients_ready: Signal[[Optimizer]] = Signal()
stepped: Signal[[Optimizer]] = Signal()
step_counted: Signal[[]] = Signal()

_built_at = WeakIdKeyDictionary()


def optimizer_built_at(optimizer: Optimizer) -> Stack:
    stack: Stack = _built_at.get(optimizer, ())
    return stack


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    """The models' parameters that it trains, also where it holds them flattened."""
    return [tensor for group in flattened.groups(optimizer) for tensor in group]


def in_backward() -> bool:
    """True also while activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def _call_module(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or thread.module_depth or thread.fetch is not None:
        return call(module, *args, **kwargs)
    if is_transparent(type(module)):  # type: ignore[arg-type]
        wrapper_called(module)
        return call(module, *args, **kwargs)
    # The first only works out a weight, which a script may read before its model is initialised.
    is_silent = isinstance(module, ParametrizationList) or scattering.is_in_own_thread(module)
    forward = None if is_silent else _begin_forward(module, args, kwargs)
    if forward is None and not is_silent:
        return call(module, *args, **kwargs)
    thread.module_depth += 1
    try:
        output = call(module, *args, **kwargs)
    finally:
        thread.module_depth -= 1
    if forward is not None:
        forward_ended(forward, output)
    return output


def _apply_replicas(call: Call, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> Any:
    """Replicas run at once, in threads that know nothing of the loop. The thread that waits announces them."""
    is_outermost = not thread.module_depth and thread.fetch is None
    if not (is_outermost and scattering.runs_in_threads and scattering.are_replicas(modules)):
        return call(modules, inputs, kwargs_tup, devices)
    forwards = [
        _begin_forward(module, tuple(args) if isinstance(args, list | tuple) else (args,), kwargs)
        for module, args, kwargs in zip(modules, inputs, kwargs_tup or [{}] * len(modules), strict=False)
    ]
    outputs = call(modules, inputs, kwargs_tup, devices)
    for forward, output in zip(forwards, outputs, strict=True):
        if forward is not None:
            forward_ended(forward, output)
    return outputs


@contained
def _begin_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Forward | None:
    module = scattering.original_of(module)
    model = None if in_backward() else model_of(module)
    if model is None:
        return None
    inputs = list(tensors_in(args))
    if kwargs:
        inputs += tensors_in(kwargs)
    forward = Forward(module, model, inputs, torch.is_grad_enabled())
    tensors, fed = [tensor for _, tensor in inputs], feed()
    fed.forward(tensors, training=forward.with_gradients and module.training)
    if forward.with_gradients:
        fed.forward_loose(tensors)
    forward_begins(forward)
    return forward


def _backward(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or in_backward():
        return call(*args, **kwargs)
    if thread.module_depth:
        inner_backward_begins()
        return call(*args, **kwargs)
    feed().backward()
    backward_begins()
    result = call(*args, **kwargs)
    here = position()
    here.backwards += 1
    here.micro_batch += 1
    backward_ended()
    return result


def _build_optimizer(call: Call, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    call(optimizer, *args, **kwargs)
    _built_at[optimizer] = user_stack(skip_constructors_of=optimizer)
    optimizer_built(optimizer)


def _hook_step(call: Call, step: Call, /) -> Call:
    """Every optimizer class passes its `step` through here once, so users' own classes are followed too."""
    hooked: Call = call(step)

    @functools.wraps(hooked)
    def followed(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or position().stepping:
            return hooked(optimizer, *args, **kwargs)
        return follow_step(hooked, optimizer, args, kwargs)

    return followed


def follow_step(step: Call, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    here = position()
    closure: Any = args[0] if args and callable(args[0]) else kwargs.get("closure")
    announced = False

    def announce() -> None:
        nonlocal announced
        if not announced:
            announced = True
            if not here.micro_batch:
                feed().backward()
            gradients_ready(optimizer)

    def closure_then_announce() -> Any:
        loss = closure()
        announce()
        return loss

    if closure is None:
        announce()
    elif args:
        args = (closure_then_announce, *args[1:])
    else:
        kwargs = {**kwargs, "closure": closure_then_announce}
    here.stepping = True
    try:
        result = step(optimizer, *args, **kwargs)
    finally:
        here.stepping = False
    if announced:
        stepped(optimizer)
        here.steps += 1
        here.micro_batch = 0
        step_counted()
    return result


def _scaled_step(call: Call, scaler: Any, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """A step that is skipped after an overflow has still had its batch, as a fused optimizer's has."""
    here = position()
    taken = here.steps
    result = call(scaler, optimizer, *args, **kwargs)
    if here.steps == taken and not here.stepping and optimizer in _built_at:
        here.skipping = True
        try:
            follow_step(lambda optimizer: None, optimizer, (), {})
        finally:
            here.skipping = False
    return result


def _create_state(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Distributed checkpoints give a new optimizer its state by a step at a rate of zero, which is no training."""
    here = position()
    stepping, here.stepping = here.stepping, True
    try:
        return call(*args, **kwargs)
    finally:
        here.stepping = stepping


def install() -> None:
    intercept("torch.nn:Module._call_impl", Layer.RECORDER, _call_module)
    intercept("torch.nn.parallel.parallel_apply:parallel_apply", Layer.RECORDER, _apply_replicas)
    intercept("torch.autograd:backward", Layer.RECORDER, _backward)
    intercept("torch.optim:Optimizer.__init__", Layer.RECORDER, _build_optimizer)
    intercept("torch.optim:Optimizer.profile_hook_step", Layer.RECORDER, _hook_step)
    intercept("torch.amp.grad_scaler:GradScaler.step", Layer.RECORDER, _scaled_step)
    intercept("torch.distributed.checkpoint.state_dict:_init_optim_state", Layer.RECORDER, _create_state)
