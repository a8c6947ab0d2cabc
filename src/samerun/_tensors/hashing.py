"""Random bits as a function of (key, sample, coordinates), in tensor operations.

A sample's block of a tensor is seen as lines along its last axis. Each line gets 64 bits from SplitMix64
over a linear form in its coordinates, and each element gets 32 from its line's and its column's. No size
enters, which is why padding changes nothing. Arithmetic is signed and wraps: no device has full unsigned support.
"""

import hashlib
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from samerun._core.errors import SamerunError

# Elements per thread that are hashed at a time on a CPU, so that the passes over them stay in its cache.
_BLOCK = 1 << 17


def mix(*parts: int | str) -> int:
    """A 63-bit key that is the same in every process, on every machine and in every release."""
    text = repr([str(part) if isinstance(part, str) else operator.index(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def signed(value: int, bits: int = 64) -> int:
    """`value` wrapped into a signed integer."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def spread(value: int) -> int:
    """SplitMix64's output for a Python integer."""
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return signed(value ^ value >> 31)


def scramble(state: Tensor) -> Tensor:
    """SplitMix64's finaliser, a bijection on int64."""
    state = _fold(state, 30, 64) * signed(0xBF58476D1CE4E5B9)
    state = _fold(state, 27, 64) * signed(0x94D049BB133111EB)
    return _fold(state, 31, 64)


def shift_right(words: Tensor, shift: int) -> Tensor:
    """XLA shifts by dividing, which rounds a negative number up unless the bits that fall off are zero."""
    return (words & -(1 << shift) if words.device.type == "xla" else words) >> shift


def _fold(words: Tensor, shift: int, bits: int) -> Tensor:
    # The mask undoes the sign extension of a signed shift.
    return shift_right(words, shift).bitwise_and_((1 << (bits - shift)) - 1).bitwise_xor_(words)


def by_sample(samples: Tensor, shape: Sequence[int], axis: int) -> tuple[int, ...]:
    """`shape` rearranged as (samples, rows of each, the other axes)."""
    if samples.ndim != 1 or samples.dtype != torch.int64:
        raise SamerunError(f"sample ids must be one int64 per sample, not {samples.dtype} {tuple(samples.shape)}")
    if not -len(shape) <= axis < len(shape):
        raise SamerunError(f"a tensor of shape {tuple(shape)} has no axis {axis} to hold the samples")
    axis %= len(shape)
    count, rows = samples.shape[0], shape[axis]
    each = rows // count if count else 0
    if each * count != rows:
        raise SamerunError(
            f"axis {axis} of shape {tuple(shape)} cannot be shared among {count} samples: "
            "give the ids of this very batch, and the axis that holds it"
        )
    return (count, each, *shape[:axis], *shape[axis + 1 :])


def as_requested(values: Tensor, axis: int) -> Tensor:
    """Undo `by_sample` on a tensor."""
    return values.flatten(0, 1).movedim(0, axis)


def long_words(key: int, samples: Tensor, shape: Sequence[int]) -> Tensor:
    """64 bits for each position in `shape`, whose first axis is the samples."""
    state = samples * _stride(0) + spread(key)
    for axis in range(1, len(shape)):
        state = state.unsqueeze(-1)
        if shape[axis] != 1:
            # Axes count from the end, so that (batch * time, width) and (batch, time, width) agree.
            state = state + torch.arange(shape[axis], device=samples.device) * _stride(len(shape) - axis)
    return scramble(state)


def _stride(axis: int) -> int:
    # Spread twice, or a small key would equal one move along an axis.
    return spread(spread(axis)) | 1


def words(key: int, samples: Tensor, shape: Sequence[int]) -> Tensor:
    """32 bits for each position in `shape`, whose first axis is the samples."""
    return _combine(*_ingredients(key, samples, shape)).view(tuple(shape))


def keep_mask(key: int, samples: Tensor, shape: Sequence[int], p: float) -> Tensor:
    """One byte for each position in `shape`: 0 with probability `p`, else 1."""
    threshold = min(round(p * 2**32), 2**32 - 1) - 2**31
    low, high, columns = _ingredients(key, samples, shape)
    lines = max(1, _BLOCK * torch.get_num_threads() // max(1, shape[-1]))
    if samples.device.type != "cpu" or low.shape[0] <= lines:
        return (_combine(low, high, columns) >= threshold).to(torch.uint8).view(tuple(shape))
    mask = low.new_empty((low.shape[0], shape[-1]), dtype=torch.uint8)
    for block, block_low, block_high in zip(mask.split(lines), low.split(lines), high.split(lines), strict=True):
        # A comparison is vectorised only if its result has the operands' type.
        block.copy_(_combine(block_low, block_high, columns).ge_(threshold))
    return mask.view(tuple(shape))


def _ingredients(key: int, samples: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The two halves of each line's bits, as columns, and the bits of each column, as a row."""
    lines = long_words(key, samples, shape[:-1]).reshape(-1, 1)
    # Some devices saturate a narrowing cast, so both halves are brought into range first.
    low, high = ((lines << 32) >> 32).to(torch.int32), shift_right(lines, 32).to(torch.int32)
    # A bijection: two columns with equal bits would be equal in every line.
    columns = torch.arange(shape[-1], dtype=torch.int32, device=samples.device) * signed(0x9E3779B1, 32)
    columns = _fold(_fold(columns, 16, 32) * signed(0x85EBCA6B, 32), 13, 32)
    return low, high, columns


def _combine(low: Tensor, high: Tensor, columns: Tensor) -> Tensor:
    state = (low ^ columns).mul_(0x7FEB352D)
    return _fold(state, 16, 32).add_(high).mul_(signed(0x846CA68B, 32))
