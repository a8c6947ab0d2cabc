"""Folds a large tensor into a few hundred numbers, which stand for it where a copy would take too much disk.

Every element is added to one of them with a random sign. That is linear, and keeps the norm of any tensor, and so of
any difference, within a few per cent, however few elements it is in.

A pin has room for only a few sums, among which signs alone would often cancel. So there each element also gets a
random size, and the tensor's norm goes with the sums. Pins hold them, so their patterns are part of that format.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from samerun._core.replay import FOLDED
from samerun._tensors.access import raw_bytes
from samerun._tensors.sketches import Array

CHUNK = 1 << 20
# A mask's infinities would swallow its other values.
_MASKED = 1e30


def chunks(values: Tensor) -> Iterator[Array]:
    """In float64. Through the bytes, since torch's operators are slow on small tensors, and may be watched."""
    kind = str(values.dtype).removeprefix("torch.").replace("complex64", "float32").replace("complex128", "float64")
    flat = np.frombuffer(raw_bytes(values), dtype=kind)
    return (flat[start : start + CHUNK].astype(np.float64) for start in range(0, len(flat), CHUNK))


def signs(seed: int, count: int) -> Array:
    # The bit generator's own method, which is no draw of the script's.
    return 1.0 - 2 * (np.random.PCG64(seed).random_raw(count) & 1)


def fractions(seed: Sequence[int], count: int) -> Array:
    return (np.random.PCG64(seed).random_raw(count) >> np.uint64(11)) * 2.0**-53


def _sizes(seed: int, count: int, width: int) -> Array | float:
    """Their mean square is one."""
    return 1.0 if width == FOLDED else (fractions([seed], count) + 0.5) / math.sqrt(13 / 12)


@functools.cache
def _pattern(width: int) -> Array:
    """In long rows whatever the width, since numpy is slow on short ones."""
    return (signs(0, CHUNK) * _sizes(0, CHUNK, width)).reshape(-1, FOLDED)


@functools.lru_cache(maxsize=256)
def _turning(chunk: int, width: int) -> Array:
    return signs(chunk, width) * _sizes(chunk, width, width)


def _sums(values: Tensor, width: int, may_mask: bool = False) -> tuple[Array, float]:
    sums, squares = np.zeros(width), 0.0
    with np.errstate(all="ignore"):
        for number, chunk in enumerate(chunks(values), 1):
            if not (square := float(chunk @ chunk)) < _MASKED**2 and may_mask:
                chunk = np.where(np.abs(chunk) < _MASKED, chunk, np.copysign(math.pi, chunk))
                square = float(chunk @ chunk)
            rows = np.concatenate((chunk, np.zeros(lacking))) if (lacking := -len(chunk) % FOLDED) else chunk
            columns = np.einsum("ij,ij->j", rows.reshape(-1, FOLDED), _pattern(width)[: len(rows) // FOLDED])
            sums += columns.reshape(-1, width).sum(0) * _turning(number, width)
            squares += square
    return sums, math.sqrt(squares)


def fold(values: Tensor) -> Tensor:
    return torch.from_numpy(_sums(values, FOLDED)[0])


def fold_for_a_pin(values: Tensor, width: int, may_mask: bool) -> tuple[float, ...]:
    """The sums and the norm, in float32. Together they are about as long as the tensor, and never much shorter."""
    sums, norm = _sums(values, width, may_mask)
    with np.errstate(all="ignore"):
        return tuple((np.append(sums, norm) / math.sqrt(2)).astype(np.float32).tolist())


def unfold(sums: Tensor, shape: list[int]) -> Tensor:
    """A tensor of about the same norm as the one that was folded, and at an acute angle to it."""
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    flat = np.frombuffer(raw_bytes(values), dtype=np.float32)
    shares = next(chunks(sums))
    shares = shares if len(shares) == FOLDED else shares[:-1] * math.sqrt(2)
    width = len(shares)
    shares = shares / math.sqrt(max(len(flat) / width, 1))
    for number, start in enumerate(range(0, len(flat), CHUNK), 1):
        part = flat[start : start + CHUNK]
        rows = _pattern(width)[: -(-len(part) // FOLDED)] * np.tile(shares * _turning(number, width), FOLDED // width)
        part[:] = rows.reshape(-1)[: len(part)]
    return values
