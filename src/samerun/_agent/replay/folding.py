"""Folds a large tensor into a few hundred numbers, which stand for it where a copy would take too much disk.

Every element is added to one of them with a random sign. That is linear, and keeps the norm of any tensor, and so of
any difference, within a few per cent, however few elements it is in.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from samerun._core.replay import FOLDED
from samerun._tensors.access import raw_bytes
from samerun._tensors.sketches import Array

CHUNK = 1 << 20


def chunks(values: Tensor) -> Iterator[Array]:
    """In float64. Through the bytes, since torch's operators are slow on small tensors, and may be watched."""
    kind = str(values.dtype).removeprefix("torch.").replace("complex64", "float32").replace("complex128", "float64")
    flat = np.frombuffer(raw_bytes(values), dtype=kind)
    return (flat[start : start + CHUNK].astype(np.float64) for start in range(0, len(flat), CHUNK))


def signs(seed: int, count: int) -> Array:
    # The bit generator's own method, which is no draw of the script's.
    return 1.0 - 2 * (np.random.PCG64(seed).random_raw(count) & 1)


@functools.cache
def _pattern() -> Array:
    return signs(0, CHUNK).reshape(-1, FOLDED)


def fold(values: Tensor) -> Tensor:
    sums = np.zeros(FOLDED)
    with np.errstate(all="ignore"):
        for number, chunk in enumerate(chunks(values), 1):
            rows = np.pad(chunk, (0, -len(chunk) % FOLDED)).reshape(-1, FOLDED)
            sums += np.einsum("ij,ij->j", rows, _pattern()[: len(rows)]) * signs(number, FOLDED)
    return torch.from_numpy(sums)


def unfold(sums: Tensor, shape: list[int]) -> Tensor:
    """A tensor of about the same norm as the one that was folded, and at an acute angle to it."""
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    flat = np.frombuffer(raw_bytes(values), dtype=np.float32)
    shares = next(chunks(sums)) / math.sqrt(len(flat) / FOLDED)
    for number, start in enumerate(range(0, len(flat), CHUNK), 1):
        part = flat[start : start + CHUNK]
        rows = _pattern()[: -(-len(part) // FOLDED)] * (shares * signs(number, FOLDED))
        part[:] = rows.reshape(-1)[: len(part)]
    return values
