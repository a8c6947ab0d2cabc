"""The ranks that hold the same model and get different data."""

import os
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from samerun._agent.frameworks import xla
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.models import Model
from samerun._agent.remedies import notes
from samerun._core.remedies import tag
from samerun._tensors import fingerprints
from samerun._tensors.access import is_distributed, is_readable, is_sharded
from samerun._tensors.exchange import is_grouped

_MOST_VALUES = 1 << 14

# The data-parallel group, once a wrapper has named it.
_ranks: list[int] = []
_group: Any = None


def place() -> tuple[int, int] | None:
    """This replica's number, and how many there are. None where ranks may as well be parts of one model."""
    if not is_grouped():
        return xla.replica() or (0, 1)
    return (_ranks.index(dist.get_rank()), len(_ranks)) if dist.get_rank() in _ranks else None


def ranks() -> list[int]:
    return _ranks or list(range(dist.get_world_size()))


def width() -> int:
    return (place() or (0, dist.get_world_size()))[1]


def is_as_measured(code: str, world: int) -> bool:
    """A factor or a batch size that was measured at one number of processes is wrong at another."""
    here = dist.get_world_size() if is_grouped() else int(os.environ.get("WORLD_SIZE") or width())
    if here != world:
        notes.could_not(code, f"it was measured on {world} processes and this run has {here}, so it is left alone")
    return here == world


def group() -> Any:
    return _group and _group()


def whole_tensors(model: Model) -> dict[int, Tensor]:
    """By tag, each once, without shards."""
    found: dict[int, tuple[int, Tensor]] = {}
    for name, tensor, _, _ in model.tensors():
        if is_readable(tensor) and not is_sharded(tensor) and not is_distributed(tensor):
            found.setdefault(id(tensor), (tag(f"{model.key}/{name}", tensor.shape), tensor))
    return dict(found.values())


def digest(tensor: Tensor) -> int:
    return fingerprints.of_tensor(tensor, _MOST_VALUES)


def _wrap(call: Call, wrapper: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    global _group
    call(wrapper, *args, **kwargs)
    # A group that outlives `destroy_process_group` can abort the process as it exits.
    _group = weakref.ref(wrapper.process_group)
    _ranks[:] = dist.get_process_group_ranks(_group())


def _shard(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    mesh = kwargs.get("mesh")
    _ranks[:] = range(dist.get_world_size()) if mesh is None else mesh.mesh.flatten().tolist()
    return call(*args, **kwargs)


def install() -> None:
    intercept("torch.nn.parallel.distributed:DistributedDataParallel.__init__", Layer.REMEDY, _wrap)
    intercept("torch.distributed.fsdp._fully_shard._fully_shard:fully_shard", Layer.REMEDY, _shard)
