"""Stateless random draws: each number is a function of (key, the sample's id, coordinates within the sample).

`samples` holds one int64 id per sample. `shape[axis]` is its length or a multiple of it, in which case each
sample owns that many consecutive rows. Batch size, row order and padding at the end of any other axis change
nothing. All work is done on the result's device, and no generator is touched.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samerun._core.errors import SamerunError
from samerun._tensors import compiled_hashing, hashing
from samerun._tensors.hashing import mix

__all__ = ["attention", "dropout", "integers", "mix", "normal", "uniform"]

Device = torch.device | str | None

_LARGE = 1 << 16


def uniform(
    key: int,
    samples: Tensor,
    shape: Sequence[int],
    *,
    axis: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> Tensor:
    """Numbers in (0, 1), on `device` or else where `samples` is.

    They have 23 random bits whatever the type, so that changing a run's precision does not change its noise.
    """
    _require_real(dtype)
    layout = hashing.by_sample(samples, shape, axis)
    bits = compiled_hashing.words(key, samples.to(device), layout)
    values = hashing.shift_right(bits, 9).to(torch.float32).add_(2**22 + 0.5).mul_(2**-23).to(dtype)
    if dtype.itemsize < 4:
        values = values.clamp(max=1 - torch.finfo(dtype).eps / 2)
    return hashing.as_requested(values, axis).contiguous()


def normal(
    key: int,
    samples: Tensor,
    shape: Sequence[int],
    *,
    axis: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> Tensor:
    """Standard normal numbers: the quantiles of `uniform`'s, and so within 5.3 of zero."""
    _require_real(dtype)
    values = uniform(key, samples, shape, axis=axis, device=device)
    return torch.erfinv(values * 2 - 1).mul_(math.sqrt(2)).to(dtype)


def integers(
    key: int,
    samples: Tensor,
    shape: Sequence[int],
    low: int,
    high: int,
    *,
    axis: int = 0,
    dtype: torch.dtype = torch.int64,
    device: Device = None,
) -> Tensor:
    """Integers from `low` up to, but without, `high`."""
    if not 0 < high - low < 2**63:
        raise SamerunError(f"cannot draw integers from {low} up to {high}: the range must hold 1 to 2**63 - 1 values")
    layout = hashing.by_sample(samples, shape, axis)
    bits = compiled_hashing.long_words(key, samples.to(device), layout)
    return hashing.as_requested(((bits & (2**63 - 1)) % (high - low) + low).to(dtype), axis).contiguous()


def dropout(x: Tensor, p: float, key: int, samples: Tensor, *, axis: int = 0, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p` and scale the rest. One byte per element is kept for the gradient."""
    if not 0 <= p <= 1:
        raise SamerunError(f"a dropout probability must be between 0 and 1, not {p}")
    if p == 0:
        return x
    if p == 1:
        return x.mul_(0) if inplace else x * 0
    layout = hashing.by_sample(samples, x.shape, axis)
    mask = hashing.as_requested(compiled_hashing.keep_mask(key, samples.to(x.device), layout, p), axis)
    if x.is_cpu and not inplace and not torch.compiler.is_compiling() and x.numel() >= _LARGE:
        masked: Tensor = _Masked.apply(x, mask, 1 / (1 - p))  # type: ignore[no-untyped-call]
        return masked
    return (x.mul_(mask) if inplace else x * mask).mul_(1 / (1 - p))


def attention(
    query: Tensor,
    key_: Tensor,
    value: Tensor,
    key: int,
    samples: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` with keyed dropout. Axis 0 is the batch, which may be merged with the heads.

    Fused kernels draw their own masks, so this holds the whole matrix of weights, as PyTorch's math kernel does.
    """
    if enable_gqa:
        key_ = key_.repeat_interleave(query.shape[-3] // key_.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    precise = torch.promote_types(query.dtype, torch.float32)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = ((query.to(precise) * scale) @ key_.to(precise).transpose(-2, -1)).to(precise)
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        # A query that may see nothing gives zeros, as in PyTorch, and not NaN.
        blind = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1)
    output = dropout(weights, dropout_p, key, samples) @ value.to(precise)
    if attn_mask is not None:
        output = output.masked_fill(blind, 0)
    # Under autocast the product already has the type that PyTorch's would.
    return output.to(query.dtype) if output.dtype == precise else output


class _Masked(torch.autograd.Function):
    """`x * mask * scale` in one allocation. On a CPU the plain product first converts the mask in a second one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, mask: Tensor, scale: float) -> Tensor:
        return torch.empty_like(x).copy_(mask).mul_(x).mul_(scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
        _, mask, ctx.scale = inputs
        ctx.save_for_backward(mask)
        ctx.save_for_forward(mask)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Masked.jvp(ctx, gradient), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return _Masked.apply(tangent, *ctx.saved_tensors, ctx.scale)  # type: ignore[no-untyped-call]


def _require_real(dtype: torch.dtype) -> None:
    if not dtype.is_floating_point:
        raise SamerunError(f"keyed noise needs a floating-point type, not {dtype}")
