"""Small stand-ins for batches, weights and generators. Taking one changes nothing."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_ELEMENTS = 4096
_ROWS = 512
# Reading a tensor on a lazy device would run its graph.
READABLE = ("cpu", "cuda", "xpu", "mps")


def batch_rows(batch: Any) -> tuple[int, list[str]]:
    """The length of the first tensor in `batch`, and a hash for each row of all the tensors of that length."""
    tensors = [tensor for tensor in _tensors(batch) if _is_plain(tensor) and tensor.ndim and tensor.numel()]
    if not tensors:
        return 0, []
    count = len(tensors[0])
    parts = [_row_bytes(tensor.detach()[:_ROWS]) for tensor in tensors if len(tensor) == count]
    return count, [_digest(row.tobytes()) for row in torch.cat(parts, 1).numpy()]


def weights(model: nn.Module) -> dict[str, list[float]]:
    """For each parameter that replicas must share: its sum, a projection of it, and an estimate of its norm."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        return {}
    own = {name for module in model.modules() for name in getattr(module, "parameters_to_ignore", ())}
    summary = {}
    for name, parameter in model.named_parameters():
        is_shard = hasattr(parameter, "ds_id") or getattr(parameter, "_fsdp_flattened", False)
        is_own = name.removeprefix("module.") in own or getattr(parameter, "_ddp_ignored", False)
        if is_shard or is_own or not (_is_plain(parameter) and parameter.is_floating_point() and parameter.numel()):
            continue
        flat = parameter.detach().flatten()
        some = flat[:: _stride(len(flat))].float()
        # The sum sees every element, and the projection sees changes that cancel in the sum.
        parts = torch.stack([some * torch.arange(len(some), device=some.device).cos(), some * some]).sum(1)
        total, projection, squares = torch.cat([flat.sum(dtype=torch.float32)[None], parts]).tolist()
        share = math.sqrt(len(flat) / len(some))
        summary[name] = [total, projection * share, math.sqrt(squares) * share]
    return summary


def generator_state(device: torch.device, generator: torch.Generator | None = None) -> str | None:
    """A hash of what decides the next numbers."""
    device = device if generator is None else generator.device
    if device.type not in READABLE:
        return None
    if device.type == "cpu":
        # The state starts with the seed, which has no further effect.
        return _digest((generator or torch.default_generator).get_state()[8:].numpy().tobytes())
    state = getattr(torch, device.type).get_rng_state(device) if generator is None else generator.get_state()
    return _digest(state.numpy().tobytes())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return is_dense and not is_wrapper and not nn.parameter.is_lazy(tensor) and tensor.device.type in READABLE


def _row_bytes(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(len(tensor), -1)
    some = rows[:, :: _stride(rows.shape[1])].clone(memory_format=torch.contiguous_format)
    return some.cpu().view(torch.uint8)


def _stride(length: int) -> int:
    # Odd, so that it does not follow one column of a matrix whose width is a power of two.
    return length // _ELEMENTS | 1


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
