"""The lead's tensors, one file each, so that no process holds a second copy of the model."""

import hashlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun.loop.tensors import is_distributed, local, raw_bytes
from samerun.replay.exchange import Difference
from samerun.replay.inside import stage

_CHUNK = 1 << 20


def path_of(*parts: object) -> Path:
    return Path(stage.told.store, hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest())


def publish(path: Path, content: Any) -> None:
    """Whole or not at all, since several of the lead's ranks may write the same file."""
    draft = path.with_suffix(f".{os.getpid()}")
    with draft.open("wb") as file:
        file.write(content)
    draft.replace(path)


def whole(tensor: Any) -> Tensor:
    """On the host, in float32 unless it is wider or no float. For a sharded tensor, every rank must ask."""
    values = local(tensor.full_tensor() if is_distributed(tensor) else tensor).cpu()
    return values.float() if values.is_floating_point() and values.element_size() < 4 else values


def as_array(tensor: Tensor) -> np.ndarray[Any, Any]:
    values = whole(tensor).clone()
    return (torch.view_as_real(values) if values.is_complex() else values).numpy()


def save(tensor: Tensor, *name: object) -> None:
    values = whole(tensor)
    if stage.rank() == 0:
        header = f"{str(values.dtype).removeprefix('torch.')} {' '.join(map(str, values.shape))}"
        path_of(*name).with_suffix(".type").write_text(header)
        publish(path_of(*name), raw_bytes(values))


def load(*name: object) -> Tensor | None:
    path = path_of(*name)
    if not path.exists():
        return None
    dtype, *shape = path.with_suffix(".type").read_text().split()
    values = torch.empty(list(map(int, shape)), dtype=getattr(torch, dtype), device="cpu")
    with path.open("rb") as file:
        file.readinto(raw_bytes(values))
    return values


def assign(tensor: Any, values: Tensor) -> None:
    with torch.no_grad():
        if is_distributed(tensor):
            distribute = sys.modules[type(tensor).__module__].distribute_tensor
            shards = distribute(values.to(tensor.device), tensor.device_mesh, tensor.placements, src_data_rank=None)
            tensor._local_tensor.copy_(shards._local_tensor)
        else:
            # Through `.data`, so that a graph which holds the tensor stays valid. A lazy tensor has no such alias.
            (tensor if tensor.device.type == "xla" else tensor.data).copy_(values)


def perturb(values: Tensor, size: float, name: str) -> Tensor:
    """Each element up or down by that share of itself, in place, and alike on every rank."""
    if size and values.is_floating_point():
        signs = np.random.Generator(np.random.PCG64(list(name.encode())))
        for chunk in values.view(-1).split(_CHUNK):
            # The bit generator's own method, which is no draw of the script's.
            up = torch.from_numpy((signs.bit_generator.random_raw(len(chunk)) & 1).astype(np.float32))
            chunk.mul_(up.mul_(2 * size).add_(1 - size))
    return values


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (chunk.double() for chunk in values.reshape(-1).split(_CHUNK))


def difference(name: str, own: Tensor, theirs: Tensor, origin: Tensor | None = None) -> Difference:
    """Of the two tensors or, with an `origin`, of how far each has moved from it."""
    sums = [0.0] * 4
    origins = _chunks(origin) if origin is not None else None
    for one, other in zip(_chunks(own), _chunks(theirs), strict=True):
        if origins is not None:
            start = next(origins)
            one, other = one - start, other - start
        gap = one - other
        for place, (left, right) in enumerate(((gap, gap), (other, other), (one, one), (one, other))):
            sums[place] += float((left * right).sum())
    return Difference(name, math.sqrt(sums[0]), math.sqrt(sums[1]), math.sqrt(sums[2]), sums[3])
