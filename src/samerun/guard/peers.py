"""Find the ranks that are this one's replicas, and the store that they share."""

import os
from collections import Counter

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samerun._tensors import exchange
from samerun.guard.board import Board

# Guards on one group find each other by the order in which they were made.
_made: Counter[object] = Counter()


def replica_group(model: nn.Module) -> "dist.ProcessGroup | None":
    """The data-parallel group, if the model's wrapper tells it."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            group: dist.ProcessGroup = module.process_group
            return group
    return None


def obstacle(model: nn.Module, group: "dist.ProcessGroup | None") -> str | None:
    """Why ranks cannot be compared, in a job that has several."""
    if not exchange.has_group():
        launched = os.environ.get("WORLD_SIZE", "1")
        return None if launched == "1" else f"WORLD_SIZE is {launched}, but this process is in no process group"
    meshes = {parameter.device_mesh for parameter in model.parameters() if hasattr(parameter, "device_mesh")}
    only_sharded = any(base.__name__ == "FSDPModule" for module in model.modules() for base in type(module).__mro__)
    if group is None and meshes and not (only_sharded and all(mesh.ndim == 1 for mesh in meshes)):
        return "the model is split over a device mesh, so pass its data-parallel `group`"
    return None


def open_board(group: "dist.ProcessGroup | None") -> Board | None:
    """None for a process without peers."""
    if not exchange.has_group() or dist.get_world_size(group) < 2:
        return None
    group = group or dist.group.WORLD
    assert group is not None
    _made[name := group.group_name] += 1
    prefix = f"samerun-guard/{group.size()}/{_made[name]}"
    board = Board(exchange.store_of(group), prefix, group.rank(), group.size())
    board.exchange()
    return board
