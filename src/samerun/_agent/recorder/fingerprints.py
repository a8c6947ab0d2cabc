"""Digests of samples and data sets. A sample's digest is the same before collation and as a row of a batch."""

import array
import numbers
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from samerun._agent.loop.tensors import is_readable, local, members_of, raw_bytes, small_bytes, strided

_MOST_FIELDS = 4
_COARSE_VALUES = 16
_DEEPEST = 5

# The exact digest, and one that rounding errors rarely change.
Digests = tuple[int, int]


def _of_bytes(data: memoryview, float_size: int = 0) -> Digests:
    exact = zlib.crc32(data)
    if float_size < 2 or not len(data):
        return exact, exact
    # Little-endian, so a number's last two bytes are its sign, exponent and leading digits.
    halves = float_size // 2
    stride = halves * (len(data) // float_size // _COARSE_VALUES | 1)
    return exact, zlib.crc32(data.cast("H")[halves - 1 :: stride].tobytes())


def _float_size(tensor: Tensor) -> int:
    return tensor.element_size() if tensor.is_floating_point() else 0


def _of_numbers(values: Sequence[Any]) -> Digests | None:
    for code, float_size in (("q", 0), ("d", 8)):
        try:
            return _of_bytes(memoryview(array.array(code, values)).cast("B"), float_size)
        except (TypeError, OverflowError):
            continue
    return None


def _parts(value: Any, depth: int = 0) -> Iterator[Digests]:
    if isinstance(value, Tensor):
        if is_readable(value) and value.device.type != "xla":
            yield _of_bytes(raw_bytes(value if value.layout is _STRIDED else local(value)), _float_size(value))
    elif isinstance(value, str | bytes | os.PathLike):
        yield _of_bytes(memoryview(value if isinstance(value, bytes) else str(value).encode(errors="replace")))
    elif hasattr(value, "tobytes") and not getattr(getattr(value, "dtype", None), "hasobject", False):
        is_float = getattr(getattr(value, "dtype", None), "kind", "") == "f"
        yield _of_bytes(memoryview(value.tobytes()), value.dtype.itemsize if is_float else 0)
    elif isinstance(value, numbers.Real):
        yield _of_numbers([value]) or (0, 0)
    elif isinstance(value, list) and value and isinstance(value[0], int | float) and (listed := _of_numbers(value)):
        yield listed
    elif depth < _DEEPEST:
        for member in members_of(value):
            yield from _parts(member, depth + 1)


_STRIDED = Tensor().layout


def _merged(parts: Sequence[Digests]) -> Digests:
    exact, coarse = (zlib.crc32(array.array("I", column)) for column in zip(*parts, strict=True))
    return exact, coarse


def _columns(samples: list[list[Digests]]) -> list[list[Digests]]:
    if not samples or not all(samples):
        return []
    if len({len(parts) for parts in samples}) > 1:
        return [[_merged(parts) for parts in samples]]
    if len(samples[0]) > _MOST_FIELDS:
        samples = [[*parts[: _MOST_FIELDS - 1], _merged(parts[_MOST_FIELDS - 1 :])] for parts in samples]
    return [list(column) for column in zip(*samples, strict=True)]


def _sample_parts(sample: Any) -> list[Digests]:
    """As `_parts`, with a short way for the usual sample: a tuple of small, plain tensors."""
    if type(sample) is not tuple:
        return list(_parts(sample))
    parts = []
    for member in sample:
        if type(member) is Tensor and (data := small_bytes(member)) is not None:
            parts.append(_of_bytes(memoryview(data), _float_size(member)))
        else:
            parts.extend(_parts(member, 1))
    return parts


def sample_columns(samples: Any) -> list[list[Digests]]:
    """One column for each part of a sample. Empty where the samples are of a kind that cannot be read."""
    return _columns(list(map(_sample_parts, samples))) if isinstance(samples, list | tuple) else []


def row_columns(tensors: list[Tensor]) -> list[list[Digests]]:
    parts = []
    for tensor in tensors:
        data, rows = raw_bytes(tensor), len(tensor)
        width = len(data) // max(rows, 1)
        parts.append([_of_bytes(data[row * width : (row + 1) * width], _float_size(tensor)) for row in range(rows)])
    return _columns([list(row) for row in zip(*parts, strict=True)])


def behind_subsets(dataset: Any, indices: list[int] | None = None) -> tuple[Any, list[int] | None]:
    """The data set that a split was taken from, and the indices there."""
    while isinstance(dataset, Subset):
        indices = indices and [int(dataset.indices[index]) for index in indices]
        dataset = dataset.dataset
    return dataset, indices


def dataset_digest(dataset: Any) -> int:
    """From a bounded look at its attributes. Asking it for a sample could draw numbers or read files."""
    parts = [(zlib.crc32(type(dataset).__name__.encode()),) * 2]
    pending = [(dataset, 0)]
    for _ in range(256):
        if not pending:
            break
        value, depth = pending.pop()
        if isinstance(value, Tensor):
            parts.extend(_parts(_few(value)) if value.layout is _STRIDED and is_readable(value) else ())
        elif hasattr(value, "flat") and hasattr(value, "dtype"):
            parts.extend(_parts(value.flat[:: value.size // 64 | 1]))
        elif isinstance(value, str | bytes | numbers.Real):
            parts.extend(_parts(value))
        elif isinstance(value, list | tuple) and depth < _DEEPEST:
            parts.append((len(value), 0))
            pending.extend((member, depth + 1) for member in value[:: len(value) // 8 | 1])
        elif depth < _DEEPEST and not callable(value):
            members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            pending.extend((member, depth + 1) for _, member in zip(range(32), members.values(), strict=False))
    return _merged(parts)[0]


def _few(tensor: Tensor) -> Tensor:
    rows = tensor.detach()[:: len(tensor) // 16 | 1] if tensor.dim() else tensor.detach()
    return strided(rows, 1024)
