"""Fingerprints of tensors, generators, samples, data sets and models. Taking one changes nothing.

Records hold them, so what they are of a given value is part of the record's format. A sample's is the same before
collation and as a row of a batch. Those that are floats may be compared with a tolerance.
"""

import array
import hashlib
import math
import numbers
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from samerun._tensors.access import (
    EAGER,
    is_at_hand,
    is_lazy,
    is_readable,
    local,
    members_of,
    raw_bytes,
    small_bytes,
    strided,
    tensors_in,
)

_MOST_FIELDS = 4
_COARSE_VALUES = 16
_DEEPEST = 5
_MOST_ROWS = 512
_MOST_IN_A_ROW = _MOST_SKETCHED = 4096

# The exact digest, and one that rounding errors rarely change.
Digests = tuple[int, int]


def of_tensor(tensor: Tensor, most: int | None = None, running: int = 0) -> int:
    """Of this process's part, or of `most` values from all over it. `running` chains several tensors."""
    return zlib.crc32(raw_bytes(tensor if most is None else strided(local(tensor), most)), running)


def of_generator(generator: torch.Generator) -> int:
    """Equal where two generators are about to give the same numbers."""
    # A CPU generator's state opens with its seed, which plays no part in drawing.
    return zlib.crc32(raw_bytes(generator.get_state())[8 if generator.device.type == "cpu" else 0 :])


def of_device_generator(device: torch.device, generator: torch.Generator | None = None) -> str | None:
    """Of the one that a draw on `device` uses. None where it cannot be read."""
    if generator is not None or device.type == "cpu":
        return f"{of_generator(generator or torch.default_generator):08x}"
    return f"{of_tensor(getattr(torch, device.type).get_rng_state(device)):08x}" if device.type in EAGER else None


def of_rows(batch: Any) -> tuple[int, list[str]]:
    """The length of the first tensor in `batch`, and 64 bits for each row of all the tensors of that length."""
    tensors = [tensor for _, tensor in tensors_in(batch) if is_at_hand(tensor) and tensor.ndim and tensor.numel()]
    if not tensors:
        return 0, []
    count = len(tensors[0])
    parts = [_row_bytes(tensor.detach()[:_MOST_ROWS]) for tensor in tensors if len(tensor) == count]
    return count, [hashlib.blake2b(row.tobytes(), digest_size=8).hexdigest() for row in torch.cat(parts, 1).numpy()]


def _row_bytes(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(len(tensor), -1)
    some = rows[:, :: rows.shape[1] // _MOST_IN_A_ROW | 1].clone(memory_format=torch.contiguous_format)
    return some.cpu().view(torch.uint8)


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
        if is_readable(value) and not is_lazy(value):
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


def of_activation(values: Tensor) -> Tensor:
    """The norm, and two projections. Norms alone would not do: after a layer norm, all inputs have the same."""
    values = strided(values.detach(), _MOST_SKETCHED).float()
    places = torch.arange(1, len(values) + 1, dtype=torch.float32, device=values.device)
    signs = (torch.sin(places * places % 9973 * turn).sign() for turn in (1.0, 2.3))
    return torch.stack([values.square().sum().sqrt(), *((values * sign).sum() for sign in signs)])


def of_weights(model: nn.Module) -> dict[str, list[float]]:
    """For each parameter that replicas must share: its sum, a projection of it, and an estimate of its norm."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        return {}
    own = {name for module in model.modules() for name in getattr(module, "parameters_to_ignore", ())}
    summary = {}
    for name, parameter in model.named_parameters():
        is_shard = hasattr(parameter, "ds_id") or getattr(parameter, "_fsdp_flattened", False)
        is_own = name.removeprefix("module.") in own or getattr(parameter, "_ddp_ignored", False)
        if is_shard or is_own or not (is_at_hand(parameter) and parameter.is_floating_point() and parameter.numel()):
            continue
        flat = parameter.detach().flatten()
        some = flat[:: len(flat) // _MOST_SKETCHED | 1].float()
        # The sum sees every element, and the projection sees changes that cancel in the sum.
        parts = torch.stack([some * torch.arange(len(some), device=some.device).cos(), some * some]).sum(1)
        total, projection, squares = torch.cat([flat.sum(dtype=torch.float32)[None], parts]).tolist()
        share = math.sqrt(len(flat) / len(some))
        summary[name] = [total, projection * share, math.sqrt(squares) * share]
    return summary
