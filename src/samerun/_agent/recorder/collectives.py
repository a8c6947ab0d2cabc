"""Records process groups, how models are spread over them, and which collective a rank is waiting in."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from samerun._agent import manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.signals import Signal
from samerun._agent.recorder.recording import guarded, recorder
from samerun._agent.user_code import user_stack
from samerun._core.record import schema

# The name, the arguments and the keyword arguments.
begins: Signal[[str, tuple[Any, ...], dict[str, Any]]] = Signal()
ended: Signal[[str, tuple[Any, ...], dict[str, Any]]] = Signal()


@guarded
def _enter(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    record = recorder()
    if record.status.inside not in ("", "failed"):
        return False
    record.status.collectives += 1
    record.status.inside, record.status.site = name, record.site(user_stack())
    begins(name, args, kwargs)
    record.sync()
    return True


@guarded
def _leave(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    ended(name, args, kwargs)
    recorder().status.inside = ""
    recorder().sync()


def _collective(name: str) -> Call:
    def handler(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _enter(name, args, kwargs):
            return call(*args, **kwargs)
        result = call(*args, **kwargs)
        _leave(name, args, kwargs)
        return result

    return handler


@guarded
def _note_group() -> None:
    record = recorder()
    site = record.site(user_stack())
    record.add(schema.Group(dist.get_rank(), dist.get_world_size(), str(dist.get_backend()), site, time.time()))
    record.sync(urgent=True)


def _form_group(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    result = _collective("init_process_group")(call, *args, **kwargs)
    _note_group()
    return result


@guarded
def _note_leaving(inside: str) -> None:
    record = recorder()
    if record.is_open and not record.status.ended and record.status.inside in ("", schema.LEAVING):
        record.status.inside, record.status.site = inside, record.site(user_stack())
        record.sync()


def _leave_group(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """NCCL waits there for the other ranks. It is not counted, since a rank may leave without it."""
    _note_leaving(schema.LEAVING)
    try:
        return call(*args, **kwargs)
    finally:
        _note_leaving("")


def _parallel(kind: Any, ranks_of: Callable[[tuple[Any, ...], dict[str, Any]], Any]) -> Call:
    """`ranks_of` finds the group or mesh in a call that has been made. None is all ranks."""

    @guarded
    def note(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        group = ranks_of(args, kwargs)
        group = group[0] if isinstance(group, tuple) else group
        if hasattr(group, "mesh"):
            ranks = group.mesh.flatten().tolist()
        else:
            ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        event = schema.Parallel(kind, ranks, recorder().site(user_stack()))
        known = recorder().state(_Noted).events
        if event not in known:
            known.append(event)
            recorder().add(event)

    def handler(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        note(args, kwargs)
        return result

    return handler


class _Noted:
    def __init__(self) -> None:
        self.events: list[schema.Parallel] = []


def is_parallel(kind: str) -> bool:
    return any(event.kind == kind for event in recorder().state(_Noted).events)


def install() -> None:
    c10d = "torch.distributed.distributed_c10d"
    for name in manifest.COLLECTIVES:
        intercept(f"{c10d}:{name}", Layer.RECORDER, _collective(name))
    intercept(f"{c10d}:init_process_group", Layer.RECORDER, _form_group)
    intercept(f"{c10d}:destroy_process_group", Layer.RECORDER, _leave_group)
    ddp = "torch.nn.parallel.distributed:DistributedDataParallel"
    intercept(f"{ddp}._sync_module_buffers", Layer.RECORDER, _collective("DDP's broadcast of buffers"))
    parallel: dict[str, Call] = {
        f"{ddp}.__init__": _parallel("ddp", lambda args, _: args[0].process_group),
        "torch.distributed.fsdp._fully_shard._fully_shard:fully_shard": _parallel("fsdp", lambda _, kw: kw.get("mesh")),
        "torch.distributed.tensor.parallel.api:parallelize_module": _parallel(
            "tensor", lambda args, kwargs: args[1] if len(args) > 1 else kwargs.get("device_mesh")
        ),
        "torch.distributed.pipelining.stage:_PipelineStageBase.__init__": _parallel(
            "pipeline", lambda args, _: args[0].group
        ),
        "torch.distributed.algorithms.join:Join.__init__": _parallel("join", lambda *_: None),
    }
    for target, handler in parallel.items():
        intercept(target, Layer.RECORDER, handler)
