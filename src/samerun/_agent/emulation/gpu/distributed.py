"""NCCL by way of gloo, and the wrappers and meshes that name a GPU."""

import functools
import inspect
import os
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from samerun._agent.emulation.gpu import devices, switch
from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept

_C10D = "torch.distributed.distributed_c10d"
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"


def install() -> None:
    when_imported(_C10D, _watch_groups)
    intercept(f"{_DDP}.__init__", Layer.STAND_IN, _wrap)
    if not switch.present:
        intercept("torch.distributed.device_mesh:DeviceMesh.__init__", Layer.STAND_IN, _make_mesh)
        fsdp = "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel"
        intercept(f"{fsdp}.__init__", Layer.STAND_IN, _shard)
        intercept("torch.distributed.fsdp._flat_param:FlatParamHandle.flat_param_to", Layer.STAND_IN, _offload)
        refusal = "torch.distributed.fsdp._init_utils:_check_module_states_for_sync_module_states"
        intercept(refusal, Layer.STAND_IN, lambda call, states: switch.ask("FSDP's sync_module_states") or call(states))
    if switch.on:
        _start()


def _watch_groups(c10d: Any) -> None:
    for name in ("init_process_group", "new_group"):
        signature = inspect.signature(getattr(c10d, name))
        intercept(f"{_C10D}:{name}", Layer.STAND_IN, functools.partial(_make_group, signature))


def _start() -> None:
    intercept(f"{_DDP}._run_ddp_forward", Layer.STAND_IN, _move_inputs)
    intercept(f"{_C10D}:barrier", Layer.STAND_IN, _barrier)
    # Older releases have the first name of each pair; newer ones pass it on to the second.
    for name in ("all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"):
        intercept(f"{_C10D}:{name}", Layer.STAND_IN, _flatten)


def _make_group(signature: inspect.Signature, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    options = signature.bind(*args, **kwargs).arguments
    backend, device = options.get("backend"), options.get("device_id")
    # NCCL needs a GPU for each process. All ranks must decide alike, so none looks at its own index.
    if switch.present >= _most_on_this_machine(options):
        return call(*args, **kwargs)
    if "nccl" in str(backend).lower():
        what = "the nccl backend"
    elif devices.gpu_named(device) is not None or (device is not None and switch.present):
        what = f"a process group on {device!r}"
    else:
        return call(*args, **kwargs)
    if not switch.ask(what):
        return call(*args, **kwargs)
    kept = {name: value for name, value in options.items() if name not in ("device_id", "pg_options")}
    return call(**{**kept, "backend": "gloo"})


def _most_on_this_machine(options: dict[str, Any]) -> int:
    """A command that launches itself is told of more GPUs than it may use, so its world's size is what counts."""
    if torch.distributed.is_initialized():
        return min(switch.gpus, torch.distributed.get_world_size())
    sizes = (str(options.get("world_size")), os.environ.get("WORLD_SIZE", ""))
    return min(switch.gpus, next((int(size) for size in sizes if size.isdecimal() and int(size)), switch.gpus))


def _barrier(call: Call, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("device_ids", None)
    return call(*args[:2], **kwargs)


def _flatten(call: Call, *args: Any, **kwargs: Any) -> Any:
    """NCCL counts elements, so it takes the ranks' parts stacked as well as joined. gloo compares shapes."""

    def flat(value: Any) -> Any:
        return value.view(-1) if type(value) is torch.Tensor and value.is_contiguous() else value

    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    if len({tensor.shape[1:] for tensor in tensors}) == 1 and all(tensor.dim() for tensor in tensors):
        return call(*args, **kwargs)
    return call(*map(flat, args), **{name: flat(value) for name, value in kwargs.items()})


def _wrap(
    call: Call, ddp: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
) -> None:
    gpu = devices.gpu_named(device_ids[0] if device_ids else output_device)
    if gpu is None or len(device_ids or ()) > 1 or not switch.ask(f"DistributedDataParallel on GPU {gpu}"):
        call(ddp, module, device_ids, output_device, *args, **kwargs)
        return
    call(ddp, module, None, None, *args, **kwargs)
    ddp._samerun_gpu = gpu


def _move_inputs(call: Call, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if hasattr(ddp, "_samerun_gpu"):
        device = devices.substitute(ddp._samerun_gpu)
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
    return call(ddp, *args, **kwargs)


def _make_mesh(call: Call, mesh: Any, /, device_type: str, *args: Any, **kwargs: Any) -> None:
    if device_type == "cuda" and switch.ask('a device mesh on "cuda"'):
        device_type = "cpu"
    call(mesh, device_type, *args, **kwargs)


def _shard(call: Call, /, *args: Any, **kwargs: Any) -> None:
    device = kwargs.get("device_id")
    if device is not None or switch.on:
        kwargs["device_id"] = devices.translate("cuda" if device is None else device, "FSDP on {!r}")
    call(*args, **kwargs)


def _offload(call: Call, handle: Any, /, *args: Any, **kwargs: Any) -> None:
    """FSDP frees the gathered parameter once it has moved it to the CPU, so that move must be a copy."""
    if switch.on and not handle.is_sharded(handle.flat_param):
        handle.flat_param.data = handle.flat_param.data.clone()
    call(handle, *args, **kwargs)
