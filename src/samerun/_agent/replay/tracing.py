"""Traces one step: each module's output and its gradient, sample by sample, and where the loss is made."""

import collections
import functools
import itertools
import math
import re
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models, scattering, steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import current_samples, stage, weight_comparison
from samerun._agent.user_code import leading_into, user_stack
from samerun._core.replay import VIEWS, Traced
from samerun._tensors import sample_axis
from samerun._tensors.access import is_distributed, is_readable, tensors_in, whole

_MOST_COLUMNS = 128
_SCALING = re.compile("mul|div")

_hooked: set[str] = set()
_calls: collections.Counter[Hashable] = collections.Counter()
_backward_order = itertools.count()
_outermost: list[nn.Module] = []
# What has been traced of the outputs in the current outermost call.
_in_call: list[tuple[weakref.ref[Tensor], Traced]] = []


def _is_traced() -> bool:
    return stage.is_traced() and not steps.in_backward()


def _by_sample(tensor: Tensor, axis: int, samples: int) -> Tensor:
    if axis == VIEWS:
        return torch.unflatten(tensor, 0, (-1, samples)).transpose(0, 1)
    return torch.unflatten(tensor.movedim(axis, 0), 0, (samples, -1))


def _rows(tensor: Tensor, axis: int, samples: int) -> Tensor:
    return _by_sample(tensor, axis, samples).reshape(samples, -1).double()


def _summary(rows: Tensor, other: Tensor) -> list[list[float]]:
    """Sums that scale with the rows, and that zeros anywhere in a row leave alone."""
    size = rows.norm(dim=1)
    signed = (rows * rows.abs() * other.tanh()).sum(1) / size.clamp(min=1e-300)
    return torch.stack((size, rows.norm(p=4, dim=1), signed), 1).tolist()


def _corner(values: Tensor, axis: int, samples: int, part: slice) -> list[list[float]]:
    by_sample = _by_sample(values, axis, samples)
    corner = by_sample[(slice(None), *[part] * (by_sample.dim() - 1))].reshape(samples, -1).double()
    return torch.cat((corner.norm(dim=1, keepdim=True), corner), 1).tolist()


@stage.unwatched
def _trace(model: str, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
    batch, ids = current_samples.training_batch()
    if not _is_traced() or not ids:
        return
    module = scattering.original_of(module)
    earlier = _calls[batch, model, name, torch.is_grad_enabled()]
    _calls[batch, model, name, torch.is_grad_enabled()] += 1
    for path, tensor in tensors_in(output):
        if not (is_readable(tensor) and tensor.is_floating_point() and tensor.numel()) or is_distributed(tensor):
            continue
        if not (torch.is_grad_enabled() or module.training):
            continue
        axes = sample_axis.candidates(tensor.shape, len(ids))
        axes += [VIEWS] * (0 in axes and len(tensor) > len(ids))
        stacks = models.built_at(module), leading_into(user_stack(), type(module).forward)
        built_at, called_at = (next(iter(stack), None) for stack in stacks)
        key = f"{model}/{name} {earlier} {path} {torch.is_grad_enabled()}"
        is_outermost = bool(_outermost) and module is _outermost[0]
        traced = Traced(name, type(module).__name__, key, ids, list(tensor.shape), is_outermost, built_at, called_at)
        traced.inside = stage.inside(called_at)
        # A last layer's output is the model's own, and may go straight into the loss.
        for earlier_output, inner in _in_call if is_outermost else ():
            inner.outermost |= earlier_output() is tensor
        _in_call.append((weakref.ref(tensor), traced))
        values = whole(tensor).clone()
        traced.values = {axis: _summary(*[_rows(values, axis, len(ids))] * 2) for axis in axes}
        traced.starts = {axis: _corner(values, axis, len(ids), slice(2)) for axis in axes}
        traced.ends = {axis: _corner(values, axis, len(ids), slice(-2, None)) for axis in axes}
        traced.totals = [float(part.sum(dtype=torch.float64)) for part in (values.abs(), values, values * values)]
        stage.report.traced.append(traced)
        if tensor.requires_grad and axes:
            tensor.register_hook(functools.partial(_trace_gradient, traced, values))


@stage.unwatched
def _trace_gradient(traced: Traced, values: Tensor, gradient: Tensor | None) -> None:
    if gradient is None or traced.backward_order is not None:
        return
    traced.backward_order, gradient, samples = next(_backward_order), whole(gradient), len(traced.ids)
    for axis in traced.values:
        rows, slopes = _rows(values, axis, samples), _rows(gradient, axis, samples)
        traced.gradients[axis] = _summary(slopes, rows)
    # The last layer's output may be the model's own in another shape, and gets its gradient first.
    if (
        (traced.outermost or not traced.backward_order)
        and 0 in traced.values
        and gradient.dim() > 1
        and gradient.shape[-1] <= _MOST_COLUMNS
    ):
        traced.columns = gradient.reshape(samples, -1, gradient.shape[-1]).double().norm(dim=1).tolist()


def _forward(forward: steps.Forward) -> None:
    _outermost[:] = [forward.module]
    _in_call.clear()
    if forward.model.key not in _hooked:
        _hooked.add(forward.model.key)
        for name, module in {id(module): (name, module) for name, module in forward.model.modules()}.values():
            if not isinstance(module, torch.jit.ScriptModule) and not models.is_transparent(type(module)):  # type: ignore[arg-type]
                module.register_forward_hook(functools.partial(_trace, forward.model.key, name))


class _Reductions(TorchFunctionMode):
    """The loss is made where a tensor with a gradient last becomes one number."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_scalar = isinstance(result, Tensor) and not result.dim() and result.requires_grad
        reduces = is_scalar and any(isinstance(value, Tensor) and value.dim() for value in args)
        if is_scalar and not position().micro_batch and _is_traced() and not thread.drawing and (stack := user_stack()):
            if reduces:
                stage.report.loss_at, stage.report.loss_in = stack[0], stage.inside(stack[0])
                stage.report.loss_scaled_at, stage.report.loss_scaled_in = None, []
            elif _SCALING.search(getattr(func, "__name__", "")) and _is_no_one(args[1:]):
                stage.report.loss_scaled_at, stage.report.loss_scaled_in = stack[0], stage.inside(stack[0])
        return result


def _is_no_one(factors: Any) -> bool:
    return not any(isinstance(factor, int | float) and factor == 1 for factor in factors)


def _gradient_norm() -> float:
    gradients = [tensor.grad for tensor in weight_comparison.parameters().values() if type(tensor.grad) is Tensor]
    return math.hypot(*(float(whole(gradient).norm()) for gradient in gradients))


def _backward_ended() -> None:
    if _is_traced():
        stage.report.local_norms = [_gradient_norm()]


def _all_reduce(call: Call, /, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _is_traced() and len(stage.report.local_norms) == 1 and tensor.numel() > 1:
        stage.report.local_norms.append(_gradient_norm())
    return call(tensor, *args, **kwargs)


def install() -> None:
    if stage.told.traced_turn is not None:
        steps.forward_begins.connect(_forward)
        steps.backward_ended.connect(_backward_ended)
        intercept("torch.distributed.distributed_c10d:all_reduce", Layer.REPLAY, _all_reduce)
        torch._C._push_on_torch_function_stack(_Reductions())
