"""`nn.DataParallel` that splits its batch, with the one module playing each replica in turn.

PyTorch's own `forward` still runs, over replaced primitives, so that subclasses which scatter or gather in their own
way keep working.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import parallel
from torch.nn.parallel.scatter_gather import scatter_kwargs

from samerun._agent.emulation.gpu import devices, switch
from samerun._agent.hooks.intercept import Call, Layer, intercept


def install() -> None:
    intercept("torch.nn.parallel.data_parallel:DataParallel.__init__", Layer.STAND_IN, _wrap)
    intercept("torch.nn.parallel.data_parallel:data_parallel", Layer.STAND_IN, _run_once)
    if switch.on:
        _start()


def _start() -> None:
    handlers: dict[str, Call] = {
        "_functions:Scatter.apply": _scatter,
        "_functions:Gather.apply": _gather,
        "replicate:replicate": lambda call, network, devices, detach=False: [network] * len(devices),
        "parallel_apply:parallel_apply": _apply_in_turn,
    }
    for target, handler in handlers.items():
        intercept(f"torch.nn.parallel.{target}", Layer.STAND_IN, handler)


def _indices(device_ids: Any) -> list[int]:
    if device_ids is None:
        return list(range(switch.count()))
    named = [(devices.gpu_named(device), device) for device in device_ids]
    return [torch._utils._get_device_index(device, True) if gpu is None else gpu for gpu, device in named]


def _wrap(
    call: Call, wrapper: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0
) -> None:
    # With no GPU at all, the wrapper works and passes batches on whole, so making one is no request.
    too_few = switch.present and any(devices.missing(device) is not None for device in device_ids or ())
    if (switch.on or too_few) and switch.ask("DataParallel"):
        call(wrapper, module, [devices.substitute(gpu) for gpu in _indices(device_ids)[:1]], None, dim)
        _spread(wrapper, device_ids, dim)
    else:
        call(wrapper, module, device_ids, output_device, dim)


def _spread(wrapper: Any, device_ids: Any, dim: int) -> None:
    indices = _indices(device_ids)
    if indices:
        wrapper.device_ids, wrapper.output_device, wrapper.dim = indices, indices[0], dim
        wrapper.src_device_obj = devices.substitute(indices[0])


def _run_once(
    call: Call,
    module: Any,
    inputs: Any,
    device_ids: Any = None,
    output_device: Any = None,
    dim: int = 0,
    module_kwargs: Any = None,
) -> Any:
    if not switch.on and (switch.present or not switch.ask("data_parallel()")):
        return call(module, inputs, device_ids, output_device, dim, module_kwargs)
    indices = _indices(device_ids)
    if not isinstance(inputs, tuple):
        inputs = () if inputs is None else (inputs,)
    parts, options = scatter_kwargs(inputs, module_kwargs, indices, dim)
    outputs = parallel.parallel_apply([module] * max(len(parts), 1), parts or [()], options or None)
    return outputs[0] if len(indices) == 1 else parallel.gather(outputs, indices[0], dim)


def _scatter(call: Call, cls: Any, gpus: Any, sizes: Any, dim: int, tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    # All parts go where the module is.
    device = devices.substitute(_indices(gpus)[0])
    parts = tensor.chunk(len(gpus), dim) if sizes is None else tensor.split(list(sizes), dim)
    return tuple(part.to(device, copy=True) for part in parts)


def _gather(call: Call, cls: Any, device: Any, dim: int, *parts: torch.Tensor) -> torch.Tensor:
    joined = torch.stack(parts) if dim == 0 and all(part.dim() == 0 for part in parts) else torch.cat(parts, dim)
    return joined.cpu() if device in (-1, "cpu") else joined


def _apply_in_turn(
    call: Call, modules: Sequence[Any], inputs: Sequence[Any], kwargs_tup: Any = None, devices: Any = None
) -> list[Any]:
    # The first replica shares the module's buffers. The others get copies, taken before it has changed them.
    copies = [
        {id(buffer): buffer.clone() for buffer in module.buffers()} if place else {}
        for place, module in enumerate(modules)
    ]
    outputs = []
    for module, buffers, args, kwargs in zip(modules, copies, inputs, kwargs_tup or [{}] * len(modules), strict=True):
        with _as_replica(module, buffers):
            outputs.append(module(*(args if isinstance(args, list | tuple) else (args,)), **kwargs))
    return outputs


@contextlib.contextmanager
def _as_replica(module: torch.nn.Module, buffers: dict[int, torch.Tensor]) -> Iterator[None]:
    """A replica is thrown away, and with it whatever its forward assigned to `self`."""
    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    for attributes, before in saved:
        attributes["_buffers"] = {name: buffers.get(id(buffer), buffer) for name, buffer in before["_buffers"].items()}
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)
