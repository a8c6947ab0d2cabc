"""Follows gradient clipping."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from samerun._agent import manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.signals import Signal, position

# Finding the largest gradient costs a pass over all of them, so it is only done at first.
_STEPS_WITH_VALUES = 64

# The size that was found (a tensor), the limit, and whether that size is a norm or the largest value.
clipped: Signal[[Any, float, bool]] = Signal()


def _by_norm(call: Call, /, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> Any:
    norm = call(parameters, max_norm, *args, **kwargs)
    if not is_dynamo_compiling():
        clipped(norm, float(max_norm), True)
    return norm


def _with_norm(call: Call, /, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_dynamo_compiling():
        clipped(total_norm, float(max_norm), True)
    return call(parameters, max_norm, total_norm, *args, **kwargs)


def _by_value(call: Call, /, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_dynamo_compiling() and position().steps < _STEPS_WITH_VALUES:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        plain = [p.grad for p in parameters if type(p.grad) is Tensor and p.grad.numel() and not p.grad.is_sparse]
        if plain:
            largest = torch.stack([gradient.abs().max().to(plain[0].device) for gradient in plain]).max()
            clipped(largest, float(clip_value), False)
    return call(parameters, clip_value, *args, **kwargs)


def install() -> None:
    for target in manifest.CLIPPING_BY_NORM:
        intercept(target, Layer.RECORDER, _by_norm)
    intercept("torch.nn.utils.clip_grad:_clip_grads_with_norm_", Layer.RECORDER, _with_norm)
    intercept("torch.nn.utils.clip_grad:clip_grad_value_", Layer.RECORDER, _by_value)
