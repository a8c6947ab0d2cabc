"""The ranks that hold the same model and get different data, and ways for them to agree that cannot hang."""

import collections
import json
import os
import sys
import time
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.models import Model
from samerun._agent.loop.tensors import is_distributed, is_readable, is_sharded, local, raw_bytes, strided
from samerun._agent.remedies import notes
from samerun._core.remedies import tag

_PATIENCE_SECONDS = 60
_MOST_VALUES = 1 << 14

# The data-parallel group, once a wrapper has named it.
_ranks: list[int] = []
_group: Any = None
_compared: collections.Counter[str] = collections.Counter()


def is_grouped() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def place() -> tuple[int, int] | None:
    """This replica's number, and how many there are. None where ranks may as well be parts of one model."""
    if not is_grouped():
        xla = sys.modules.get("torch_xla.runtime")
        return (xla.global_ordinal(), xla.world_size()) if xla else (0, 1)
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
    return zlib.crc32(raw_bytes(strided(local(tensor), _MOST_VALUES)))


def _store() -> Any:
    """It may outlive a restart of the workers, which nothing counts alike on all nodes, so any key may be old."""
    return torch._C._distributed_c10d.PrefixStore("samerun", dist.distributed_c10d._get_default_store())


def _comes_true(condition: Callable[[], bool]) -> bool:
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(2 * pause, 0.1))
    return True


def from_first_rank(topic: str, own: int) -> int:
    """The first that any rank 0 gave. Rank 0 never waits, and another keeps its own number if none comes."""
    store = _store()
    if dist.get_rank() == 0:
        return int(store.compare_set(topic, "", str(own)))
    return int(store.get(topic)) if _comes_true(lambda: store.check([topic])) else own


def compare(topic: str, own: dict[int, int]) -> tuple[list[int], list[int]] | None:
    """Of the keys that all replicas have, those with equal values and those without.

    None, for all of them, if one does not come. Otherwise all are here, and a collective call is safe.
    """
    # Each fold of a cross-validation comes here with the same topic.
    _compared[topic] += 1
    store, door = _store(), f"{topic}/{_compared[topic]}/{ranks()[0]}"
    room = (_host if dist.get_rank() == ranks()[0] else _visit)(store, door, json.dumps(list(own.items())))
    if room is None:
        return None
    tables = [dict(json.loads(store.get(f"{room}/{rank}"))) for rank in ranks()]
    values = {key: {table[key] for table in tables} for key in sorted(set(own).intersection(*tables))}
    return [key for key in values if len(values[key]) == 1], [key for key in values if len(values[key]) > 1]


def _host(store: Any, door: str, table: str) -> str | None:
    """Opens a room that no earlier attempt has used, and alone declares that all have met there."""
    room = f"room {store.add('rooms', 1)}"
    store.set(f"{room}/{dist.get_rank()}", table)
    store.set(door, room)
    have_come = _comes_true(lambda: store.check([f"{room}/{rank}" for rank in ranks()]))
    return room if store.compare_set(room, "", "met" if have_come else "missed") == b"met" else None


def _visit(store: Any, door: str, table: str) -> str | None:
    """The door may still lead to an earlier attempt's room, which is closed or will never be."""
    entered: list[str] = []

    def is_decided() -> bool:
        room = store.get(door).decode() if store.check([door]) else None
        if room and room not in entered and not store.check([room]):
            store.set(f"{room}/{dist.get_rank()}", table)
            entered.append(room)
        return bool(entered) and store.check(entered[-1:])

    _comes_true(is_decided)
    return entered[-1] if entered and store.compare_set(entered[-1], "", "missed") == b"met" else None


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
