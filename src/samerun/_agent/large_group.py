"""Lets a few sampled ranks run as members of a process group that is too large for this machine.

PyTorch's fake process group stands for the whole job, and a real one joins the ranks that run.
"""

import functools
import importlib
import inspect
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FileStore, HashStore, _register_comm_hook
from torch.distributed.constants import default_pg_timeout

from samerun._agent.hooks.intercept import Call, Layer, intercept, together
from samerun._agent.loop.signals import position
from samerun._agent.recorder.recording import recorder
from samerun._agent.user_code import user_stack
from samerun._core.jobs import LargeGroup

_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
# While the model trains, these carry losses and metrics. Before that, they may decide the data or the schedule.
_COMBINING = ("reduce", "all_gather", "all_gather_into_tensor", "all_gather_single", "gather", "all_reduce_coalesced")
_HANDING_OVER = ("scatter", "recv", "irecv", "all_to_all", "all_to_all_single")


class _Simulation:
    def __init__(self, ranks: list[int], folder: Path) -> None:
        self.ranks, self.folder = ranks, folder
        self.real: Any = None
        self.doubted = False

    def form(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if self.real is None:
            store = FileStore(str(self.folder / "sampled-ranks"), len(self.ranks))
            self.real = dist.ProcessGroupGloo(store, self.ranks.index(rank), len(self.ranks), default_pg_timeout)
        return call("fake", store=HashStore(), rank=rank, world_size=world)

    def form_subgroup(self, call: Call, /, ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        return call(ranks, backend="fake")

    def joins_all(self, group: Any) -> bool:
        if group is None or group is dist.group.WORLD:
            return True
        return isinstance(group, dist.ProcessGroup) and set(self.ranks) <= set(dist.get_process_group_ranks(group))

    def doubt(self, name: str, always: bool = False) -> None:
        if not self.doubted and (always or not position().backwards):
            self.doubted = True
            where = next((f" at {Path(frame.file).name}:{frame.line}" for frame in user_stack()), "")
            recorder().note("simulated", f"The script depends on a `{name}`{where} that cannot be simulated.")

    def unsimulated(self, name: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.doubt(name, always=name in _HANDING_OVER)
        return call(*args, **kwargs)

    def barrier(self, call: Call, /, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self.joins_all(group):
            self.real.barrier().wait()
        return call(group, *args, **kwargs)

    def monitored_barrier(self, call: Call, /, group: Any = None, *args: Any, **kwargs: Any) -> None:
        self.barrier(lambda group: None, group)

    def broadcast(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(dist.broadcast).bind(*args, **kwargs).arguments
        group: Any = given.get("group") or dist.group.WORLD
        source = given.get("src")
        if source is None:
            source = dist.get_global_rank(group, given["group_src"])
        if source in self.ranks and self.joins_all(group):
            self._on_the_host(given["tensor"], lambda copy: self.real.broadcast(copy, self.ranks.index(source)))
        elif source != dist.get_rank():
            self.doubt("broadcast", always=True)
        return call(*args, **kwargs)

    def all_reduce(
        self, call: Call, /, tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        self.doubt("all_reduce")
        present = len(self.ranks) if self.joins_all(group) else 1
        if present > 1:
            real_op = dist.ReduceOp.SUM if op == dist.ReduceOp.AVG else op
            self._on_the_host(tensor, lambda copy: self.real.allreduce(copy, real_op))
        if op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            scale = (dist.get_world_size(group) if op == dist.ReduceOp.SUM else 1) / present
            tensor.detach().copy_(tensor.detach() * scale)
        return call(tensor, op, group, async_op)

    def wrap(self, call: Call, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        call(ddp, *args, **kwargs)
        # Without a hook, DDP crashes on the fake group's empty result.
        _register_comm_hook(ddp.reducer, ddp.process_group, self._average)

    def _average(self, group: Any, bucket: Any) -> Any:
        gradients = bucket.buffer()
        if self.joins_all(group):
            self._on_the_host(gradients.div_(len(self.ranks)), self.real.allreduce)
        future: Any = torch.futures.Future()
        future.set_result(gradients)
        return future

    @staticmethod
    def _on_the_host(tensor: Tensor, collective: Call) -> None:
        copy = tensor.detach().cpu().contiguous()
        collective(copy).wait()
        tensor.detach().copy_(copy)


def _ignore(call: Call, /, *args: Any, **kwargs: Any) -> None:
    return None


def install(job: LargeGroup) -> None:
    simulation = _Simulation(job.ranks, Path(job.folder))
    handlers: dict[str, Call] = {
        f"{_C10D}:init_process_group": simulation.form,
        f"{_C10D}:new_group": simulation.form_subgroup,
        f"{_C10D}:barrier": simulation.barrier,
        f"{_C10D}:monitored_barrier": simulation.monitored_barrier,
        f"{_C10D}:broadcast": simulation.broadcast,
        f"{_C10D}:all_reduce": simulation.all_reduce,
        f"{_DDP}.__init__": simulation.wrap,
        f"{_DDP}.register_comm_hook": _ignore,
        **{f"{_C10D}:{name}": functools.partial(simulation.unsimulated, name) for name in _COMBINING + _HANDING_OVER},
    }
    with together():
        for target, handler in handlers.items():
            intercept(target, Layer.SANDBOX, handler)
