"""Round float32 values to a shorter mantissa: to nearest, ties to even."""

import torch

_DROPPED_BITS = 23 - 10


def to_tf32(values: torch.Tensor) -> torch.Tensor:
    bits = values.view(torch.int32)
    odd = (bits >> _DROPPED_BITS) & 1
    rounded = (bits + odd + ((1 << _DROPPED_BITS - 1) - 1)) & -(1 << _DROPPED_BITS)
    # The carry could turn a NaN into an infinity or a zero.
    return torch.where(values.isnan(), values, rounded.view(torch.float32))


def to_bfloat16(values: torch.Tensor) -> torch.Tensor:
    # Not through `bfloat16`, which the replay widens.
    return values.type(torch.bfloat16).float()
