"""Describes a sample in a few numbers, by which it is found again on the other side in spite of rounding."""

import functools
import numbers
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun._core.replay import Summary
from samerun._tensors.access import is_readable, members_of, whole

Array = np.ndarray[Any, Any]
_DEEPEST = 5
_MOST_PARTS = 8


def as_array(tensor: Tensor) -> Array:
    values = whole(tensor).clone()
    return (torch.view_as_real(values) if values.is_complex() else values).numpy()


@functools.lru_cache(maxsize=16)
def _weights(length: int) -> Array:
    return np.cos(np.arange(1, length + 1) ** 2 * 1.618) / np.sqrt(length)  # type: ignore[no-any-return]


def of_array(array: Array) -> list[float]:
    shape = zlib.crc32(str(array.shape).encode())
    if array.dtype.kind != "f" or not array.size:
        exact = array.astype(np.int64) if array.dtype.kind in "biu" else array
        return [zlib.crc32(exact.tobytes(), shape)]
    values = np.nan_to_num(array.reshape(-1).astype(np.float64), posinf=1e30, neginf=-1e30)
    size = len(values)
    return [shape, float(values.sum() / size), float(np.sqrt(values @ values / size)), float(values @ _weights(size))]


def _parts(value: Any, depth: int) -> Iterator[list[float]]:
    if isinstance(value, Tensor):
        if is_readable(value):
            yield of_array(as_array(value))
    elif isinstance(value, str | bytes | os.PathLike):
        yield [zlib.crc32(value if isinstance(value, bytes) else str(value).encode(errors="replace"))]
    elif isinstance(value, numbers.Real) or _is_numbers(value) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield [zlib.crc32(str(value).encode(errors="replace"))] if array.dtype.hasobject else of_array(array)
    elif depth < _DEEPEST:
        for member in members_of(value):
            yield from _parts(member, depth + 1)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) <= {int, float, bool}


def of_sample(sample: Any) -> Summary:
    parts = list(_parts(sample, 0))
    if len(parts) <= _MOST_PARTS:
        return parts
    rest = parts[_MOST_PARTS - 1 :]
    sums = [sum(part[place] * (1 + n / len(rest)) for n, part in enumerate(rest) if part[1:]) for place in (1, 2, 3)]
    return [*parts[: _MOST_PARTS - 1], [zlib.crc32(str([part[0] for part in rest]).encode()), *sums]]
