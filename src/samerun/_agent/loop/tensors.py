"""Reaching the tensors in nested values, sharded or not."""

import ctypes
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_DEEPEST = 6
_SEQUENCES = (list, tuple)
_SMALL_BYTES = 1 << 16
_PLAIN_TYPES = {torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool}


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in `value`, with the path that leads to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif depth < _DEEPEST:
        for key, child in enumerate(value) if type(value) in _SEQUENCES else children(value):
            name = f"{path}.{key}" if path else str(key)
            if type(child) is Tensor:
                yield name, child
            else:
                yield from tensors_in(child, name, depth + 1)


def children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, _SEQUENCES):
        return list(enumerate(value))
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def is_distributed(tensor: Tensor) -> bool:
    # By name, since its module differs between versions of torch.
    return type(tensor).__name__ == "DTensor"


def is_sharded(tensor: Any) -> bool:
    if is_distributed(tensor):
        return not all(placement.is_replicate() for placement in tensor.placements)
    return bool(getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False))


def shard_of(tensor: Any) -> list[int]:
    places = tensor.device_mesh.get_coordinate() if is_distributed(tensor) else None
    return (
        [place for place, how in zip(places, tensor.placements, strict=True) if not how.is_replicate()]
        if places
        else []
    )


def local(tensor: Any) -> Tensor:
    """This process's part of a tensor, dense and outside autograd. Makes no collective call."""
    part: Tensor = tensor._local_tensor.detach() if is_distributed(tensor) else tensor.detach()
    return part.to_dense() if part.is_sparse else part


def is_readable(tensor: Tensor) -> bool:
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor))


def strided(tensor: Tensor, most: int) -> Tensor:
    """At most `most` elements, from all over the tensor."""
    flat = tensor.reshape(-1)
    # An odd stride does not fall into step with rows whose length is a power of two.
    return flat if len(flat) <= most else flat[:: len(flat) // most | 1][:most]


def small_bytes(tensor: Tensor) -> bytes | None:
    """What `raw_bytes` gives, where a copy is the quickest way to it."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in _PLAIN_TYPES:
        return None
    size = tensor.nbytes
    is_plain = 0 < size <= _SMALL_BYTES and tensor.is_contiguous() and not tensor.is_neg()
    return ctypes.string_at(tensor.data_ptr(), size) if is_plain else None


def raw_bytes(tensor: Tensor) -> memoryview:
    """The values in row order. Unlike `.numpy()`, this leaves the tensor's storage resizable."""
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if not tensor.numel():
        return memoryview(b"")
    block: Any = (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())
    block.owner = tensor
    return memoryview(block).cast("B")


def members_of(sample: Any) -> list[Any]:
    """In an order that does not depend on how a mapping or an object was filled."""
    members = children(sample) or list(getattr(sample, "__dict__", {}).items())
    if not isinstance(sample, list | tuple):
        members.sort(key=lambda member: str(member[0]))
    return [member for _, member in members]
