"""Dropout, attention and noise for the current samples, in the shape of PyTorch's own functions.

Each call gives new numbers. Calls are counted per `site`, so name the site of a draw that some batches make
more often than others, such as one in a loop over the padded length.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samerun._core.errors import SamerunError
from samerun._tensors import keyed
from samerun._tensors.keyed import Device
from samerun.invariant import streams
from samerun.invariant.context import next_draw


class Dropout(nn.Module):
    """`nn.Dropout` with a mask that belongs to the sample. `axis` holds the batch. Each instance is its own site."""

    def __init__(self, p: float = 0.5, inplace: bool = False, *, axis: int = 0) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise SamerunError(f"a dropout probability must be between 0 and 1, not {p}")
        self.p, self.inplace, self.axis = p, inplace, axis
        self._site = _new_site()

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        return keyed.dropout(x, self.p, 0, next_draw("", x.device, self._site), axis=self.axis, inplace=self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}, axis={self.axis}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `torch.load` may have moved the tensor.
        super().__setstate__({**state, "_site": state["_site"].cpu()})  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dropout":
        # A stack of layers is often made of copies of one.
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__({**copy.deepcopy(vars(self), memo), "_site": _new_site()})
        return clone


def _new_site() -> Tensor:
    # A tensor lets layers share compiled code. It is no buffer, so it stays on the CPU and out of checkpoints.
    return torch.tensor(streams.next_module(), device="cpu")


def dropout(
    x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, axis: int = 0, site: str = "dropout"
) -> Tensor:
    """`F.dropout` with a mask that belongs to the sample."""
    if not training or p == 0:
        return x
    return keyed.dropout(x, p, 0, next_draw(site, x.device), axis=axis, inplace=inplace)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    site: str = "attention",
) -> Tensor:
    """`F.scaled_dot_product_attention` with keyed dropout. Only without dropout can it use a fused kernel."""
    if dropout_p == 0:
        # PyTorch 2.4 lacks this argument.
        grouped = {"enable_gqa": True} if enable_gqa else {}
        fused = nn.functional.scaled_dot_product_attention
        return fused(query, key, value, attn_mask, is_causal=is_causal, scale=scale, **grouped)
    samples = next_draw(site, query.device)
    return keyed.attention(query, key, value, 0, samples, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def rand(
    shape: Sequence[int],
    *,
    axis: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
    site: str = "rand",
) -> Tensor:
    """Uniform numbers in (0, 1) for the current samples, which lie along `axis`."""
    return keyed.uniform(0, next_draw(site, device), shape, axis=axis, dtype=dtype)


def randn(
    shape: Sequence[int],
    *,
    axis: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
    site: str = "randn",
) -> Tensor:
    """Standard normal numbers for the current samples, which lie along `axis`."""
    return keyed.normal(0, next_draw(site, device), shape, axis=axis, dtype=dtype)


def randint(
    low: int,
    high: int,
    shape: Sequence[int],
    *,
    axis: int = 0,
    dtype: torch.dtype = torch.int64,
    device: Device = None,
    site: str = "randint",
) -> Tensor:
    """Integers from `low` up to, but without, `high` for the current samples, which lie along `axis`."""
    return keyed.integers(0, next_draw(site, device), shape, low, high, axis=axis, dtype=dtype)
