"""Follow which tensors are on a pretend GPU.

That decides which generator a draw uses, whether a move copies, and what the script reads in `.device`.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils import _device

from samerun._agent.emulation.gpu import devices, generators, requests, switch
from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._tensors import random_operators

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_thread = threading.local()


class _Tracker(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        handle = _SPECIAL.get(getattr(func, "__name__", ""), _compute)
        return handle(func, args, dict(kwargs or {}))


_tracker = _Tracker()


def install() -> None:
    if not switch.on:
        return
    switch.at_request.append(_track_this_thread)
    intercept("torch.autograd.graph:_engine_run_backward", Layer.STAND_IN, _backward)
    for scripted in ("ScriptFunction", "ScriptMethod"):
        intercept(f"torch._C:{scripted}.__call__", Layer.STAND_IN, _run_scripted)
    # A compiler would trace the stand-in itself, to build CPU kernels that say nothing about the GPU's.
    when_imported("torch._dynamo", _stop_compiling)


def _stop_compiling(dynamo: Any) -> None:
    if hasattr(dynamo, "set_stance"):
        dynamo.set_stance("force_eager")
    else:
        dynamo.config.disable = True


def _track_this_thread() -> None:
    """Slip in beneath the modes that are open, since each of those leaves by popping the top."""
    if getattr(_thread, "tracked", False):
        return
    _thread.tracked = True
    modes = [_pop_mode() for _ in _get_current_function_mode_stack()][::-1]
    # The mode of `set_default_device` insists on being lowest.
    lowest = 1 if modes and isinstance(modes[0], _device.DeviceContext) and hasattr(modes[0], "old_device") else 0
    for mode in (*modes[:lowest], _tracker, *modes[lowest:]):
        _push_mode(mode)


def _backward(call: Call, *args: Any, **kwargs: Any) -> Any:
    """A mode is off while it handles `backward`, but a checkpoint's second forward must draw as its first did."""
    if _tracker in _get_current_function_mode_stack():
        return call(*args, **kwargs)
    with _tracker:
        return call(*args, **kwargs)


def _run_scripted(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    gpu = devices.gpu_for(args, {})
    if gpu is None:
        return call(*args, **kwargs)
    with generators.drawing_on(gpu):
        return _place(call(*args, **kwargs), gpu, None)


def _compute(func: Any, args: Args, kwargs: Kwargs) -> Any:
    requests.translate_options(kwargs)
    gpu = devices.gpu_for(args, kwargs)
    if gpu is None and kwargs.get("device") is None and func in _device._device_constructors():
        gpu = devices.default_gpu()
    if gpu is None:
        return func(*args, **kwargs)
    if getattr(func, "__name__", "") in random_operators.ALL:
        with generators.drawing_on(gpu):
            result = func(*args, **kwargs)
    else:
        result = func(*args, **kwargs)
    first = args[0] if args and isinstance(args[0], torch.Tensor) else None
    return result if result is first else _place(result, gpu, first)


def _place(result: Any, gpu: int, first: torch.Tensor | None) -> Any:
    """Put a call's results on `gpu`, except views of its first argument, which stay where that is."""
    kept = None if first is None else devices.storage_of(first)
    for tensor in result if isinstance(result, list | tuple) else (result,):
        if isinstance(tensor, torch.Tensor) and (storage := devices.storage_of(tensor)) is not kept:
            devices.put(storage, gpu)
    return result


def _move(source: Any, result: torch.Tensor, gpu: int | None) -> torch.Tensor:
    """A move between devices copies, though one from the CPU to the CPU does not."""
    if devices.gpu_of(result) == gpu or devices.storage_of(result) is None:
        return result
    shared = not isinstance(source, torch.Tensor) or devices.storage_of(source) is devices.storage_of(result)
    if shared and not torch.nn.parameter.is_lazy(result):
        result = result.clone()
    devices.put(devices.storage_of(result), gpu)
    return result


def _to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = func(*args, **kwargs)
    target = args[1] if len(args) > 1 else kwargs.get("device", kwargs.get("other"))
    if isinstance(target, torch.Tensor):
        return _move(args[0], result, devices.gpu_of(target))
    if target is None or isinstance(target, torch.dtype | type):
        return _move(args[0], result, devices.gpu_of(args[0]))
    return _move(args[0], result, devices.gpu_named(target))


def _cpu(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return _move(args[0], func(*args, **kwargs), None)


def _as_tensor(func: Any, args: Args, kwargs: Kwargs) -> Any:
    requests.translate_options(kwargs)
    gpu = devices.gpu_for(args, kwargs)
    if gpu is None and kwargs.get("device") is None:
        gpu = devices.default_gpu()
    return _move(args[0] if args else None, func(*args, **kwargs), gpu)


def _make_device(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and not isinstance(args[0], str) and (gpu := devices.gpu_named(args[0])) is not None:
        return args[0] if isinstance(args[0], torch.device) else func("cuda", gpu)
    return func(*args, **kwargs)


def _parse_to(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Keep a pretend GPU's device object, of which the parser would make a plain copy."""
    target = args[0] if args else kwargs.get("device")
    gpu = devices.gpu_of(target) if isinstance(target, torch.Tensor) else devices.gpu_named(target)
    parsed = func(*args, **kwargs)
    return parsed if gpu is None else (devices.substitute(gpu), *parsed[1:])


# What the script and its libraries are told about a tensor on GPU `index`.
_ANSWERS: dict[str, Callable[[int], Any]] = {
    "device": functools.partial(torch.device, "cuda"),
    "get_device": int,
    "is_cpu": lambda index: False,
    "is_cuda": lambda index: True,
}


def _read(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = func(*args, **kwargs)
    name = func.__name__ if func.__name__ != "__get__" else getattr(func.__self__, "__name__", "")
    if (name not in _ANSWERS and name != "grad") or (gpu := devices.gpu_of(args[0])) is None:
        return result
    if name == "grad":
        return _place(result, gpu, None)
    if _reader_is_told(func):
        return _ANSWERS[name](gpu)
    return devices.substitute(gpu) if name == "device" and result.type == "cpu" else result


def _reader_is_told(func: Any) -> bool:
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and not switch.is_told(frame):
        # Another mode that only passes the read on holds `func`.
        relays = frame.f_code.co_name == "__torch_function__" or switch.module_of(frame).startswith("samerun.")
        if not relays or not any(value is func for value in frame.f_locals.values()):
            return False
        frame = frame.f_back
    return frame is not None and not switch.brings_kernels(switch.module_of(frame).partition(".")[0])


def _multiply(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Only CUDA gives a product in a wider type than its operands."""
    if (wide := kwargs.pop("out_dtype", None)) is not None:
        args = tuple(value.type(wide) if isinstance(value, torch.Tensor) else value for value in args)
    return _compute(func, args, kwargs)


_SPECIAL: dict[str, Callable[[Any, Args, Kwargs], Any]] = {
    **dict.fromkeys(("addmm", "baddbmm", "bmm", "mm"), _multiply),
    "__get__": _read,
    "_parse_to": _parse_to,
    "as_tensor": _as_tensor,
    "asarray": _as_tensor,
    "cpu": _cpu,
    "device": _make_device,
    "get_device": _read,
    "to": _to,
    "type_as": _to,
}
