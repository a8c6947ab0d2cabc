"""`tf32` and `tpu`: tensors stay float32, and only the operands of products are rounded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from samerun._agent.emulation.precision import products, scope
from samerun._agent.hooks.intercept import Call, Layer, intercept

_DROPPED_BITS = 23 - 10


def install(arithmetic: str) -> None:
    shorten = {"tf32": to_tf32, "tpu": to_bfloat16}[arithmetic]
    scope.install()
    products.round_float32(lambda operands: shorten if _belongs_to_model(operands) else None)
    intercept("torch.nn.modules.module:Module._call_impl", Layer.PRECISION, _call_module)
    # These two have fused CPU kernels, whose products the dispatcher never sees.
    intercept("torch.nn.functional:scaled_dot_product_attention", Layer.PRECISION, _unfused_attention)
    intercept("torch.nn.modules.rnn:LSTM.forward", Layer.PRECISION, _unfused_lstm)


def _belongs_to_model(operands: Sequence[torch.Tensor]) -> bool:
    if scope.exempt():
        return False
    in_backward = torch._C._current_graph_task_id() != -1
    return scope.inside.model or in_backward or any(operand.requires_grad for operand in operands)


def _call_module(call: Call, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not scope.starts_model(module):
        return call(module, *args, **kwargs)
    with scope.being("model", True):
        return call(module, *args, **kwargs)


def _unfused_attention(call: Call, *args: Any, **kwargs: Any) -> Any:
    with sdpa_kernel(SDPBackend.MATH):
        return call(*args, **kwargs)


def _unfused_lstm(call: Call, *args: Any, **kwargs: Any) -> Any:
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return call(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(enabled)


def to_tf32(values: torch.Tensor) -> torch.Tensor:
    bits = values.view(torch.int32)
    odd = (bits >> _DROPPED_BITS) & 1
    rounded = (bits + odd + ((1 << _DROPPED_BITS - 1) - 1)) & -(1 << _DROPPED_BITS)
    # The carry could turn a NaN into an infinity or a zero.
    return torch.where(values.isnan(), values, rounded.view(torch.float32))


def to_bfloat16(values: torch.Tensor) -> torch.Tensor:
    # Not through `bfloat16`, which the replay widens.
    return values.type(torch.bfloat16).float()
