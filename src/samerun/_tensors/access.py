"""Reaches the tensors in nested values, and their contents: sharded, sparse or on any device."""

import copy
import ctypes
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from samerun._tensors.pieces import Piece

# The devices that compute at once.
EAGER = ("cpu", "cuda", "xpu", "mps")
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
    return type(tensor).__name__ in ("DTensor", "Piece")


def is_sharded(tensor: Any) -> bool:
    if is_distributed(tensor):
        return type(tensor) is Piece or not all(placement.is_replicate() for placement in tensor.placements)
    return bool(getattr(tensor, "_is_flat_param", False) or getattr(tensor, "_fsdp_flattened", False))


def shard_of(tensor: Any) -> list[int]:
    if type(tensor) is Piece:
        return [tensor.store.shard]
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


def is_lazy(tensor: Tensor) -> bool:
    """Reading such a tensor runs the graph that leads to it."""
    return not tensor.is_cpu and tensor.device.type == "xla"


def is_at_hand(tensor: Tensor) -> bool:
    """Dense and of no subclass that wraps others, so that reading it runs nothing else."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not is_wrapper and is_readable(tensor) and tensor.device.type in EAGER


def has_memory(value: Any) -> bool:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return is_plain and not value.is_nested and not is_lazy(value)


def address(tensor: Tensor) -> int:
    """Equal for two tensors that begin at one place in memory. Not every kind of tensor shows that."""
    return (has_memory(tensor) and tensor.numel() and tensor.data_ptr()) or id(tensor)


def whole(tensor: Any) -> Tensor:
    """On the host, in float32 unless it is wider or no float. For a sharded tensor, every rank must ask."""
    values = local(tensor.full_tensor() if is_distributed(tensor) else tensor).cpu()
    return values.float() if values.is_floating_point() and values.element_size() < 4 else values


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


def rebuilt(value: Any, leaf: Callable[[Tensor], Tensor]) -> Any:
    """In new containers, since scripts pop from them and assign to them."""
    if isinstance(value, Tensor):
        return leaf(value)
    if type(value) in (list, tuple):
        return type(value)([rebuilt(member, leaf) for member in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(rebuilt(member, leaf) for member in value)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for key, member in value.items():
            twin[key] = rebuilt(member, leaf)
        return twin
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        record = copy.copy(value)
        vars(record).update(rebuilt(vars(value), leaf))
        return record
    return value
