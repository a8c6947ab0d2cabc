"""The names of GPUs, what stands for each, and which tensors are on one."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from samerun._agent.emulation.gpu import switch

# The GPU that the script has selected, if it has.
selected: int | None = None

# A pretend GPU is the CPU, in a device object of its own: libraries treat it as the CPU, yet pass it on intact.
_pretend: dict[int, torch.device] = {}
_index_by_id: dict[int, int] = {}
# Kept on the storage, so that views and parameters share it and checkpoints do not.
_MARK = "_samerun_gpu"
# On a machine with another kind of accelerator, a bare number names one of those.
_NUMBERS_ARE_GPUS = torch._C._get_accelerator().type in ("cpu", "cuda")


def current() -> int:
    return selected or 0


def missing(device: object) -> int | None:
    """The index of the GPU that `device` names, if this machine lacks it."""
    index: int | None
    if isinstance(device, str):
        if not device.startswith("cuda"):
            return None
        with torch._C.DisableTorchFunction():
            index = torch.device(device).index
    elif isinstance(device, torch.device) and device.type == "cuda":
        index = device.index
    elif _NUMBERS_ARE_GPUS and hasattr(type(device), "__index__") and not isinstance(device, bool | torch.Tensor):
        index = int(device)  # type: ignore[call-overload]
    else:
        return None
    if index is None:
        return None if switch.present else current()
    return index if index >= switch.present else None


def substitute(index: int) -> torch.device:
    """The device that does the work of GPU `index`."""
    if switch.present:
        return torch.device("cuda", index % switch.present)
    if index not in _pretend:
        with torch._C.DisableTorchFunction():
            device = _pretend.setdefault(index, torch.device("cpu"))
        _index_by_id[id(device)] = index
    return _pretend[index]


def translate(device: Any, what: str) -> Any:
    """`device`, or its substitute if it is a missing GPU and the stand-in is on."""
    index = missing(device)
    if index is None or not switch.ask(what.format(device)):
        return device
    return substitute(index)


def gpu_named(device: object) -> int | None:
    """The pretend GPU that `device` names or stands for."""
    index = _index_by_id.get(id(device))
    return missing(device) if index is None else index


def indices_in_use() -> list[int]:
    return sorted({*range(switch.gpus), *_pretend, current()})


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # Sparse tensors and those inside `vmap` have none.
            return None


def gpu_of(tensor: torch.Tensor) -> int | None:
    return getattr(storage_of(tensor), _MARK, None)


def put(storage: object, gpu: int | None) -> None:
    with contextlib.suppress(AttributeError):
        setattr(storage, _MARK, gpu)


def gpu_for(args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """The pretend GPU on which a call with these arguments runs."""
    device = kwargs.get("device")
    if device is not None:
        return gpu_named(device)
    gpu = _first_gpu(args)
    return _first_gpu(kwargs.values()) if gpu is None and kwargs else gpu


def default_gpu() -> int | None:
    for mode in reversed(_get_current_function_mode_stack()):
        if isinstance(mode, DeviceContext):
            return gpu_named(mode.device)
    return None


def _first_gpu(values: Iterable[Any]) -> int | None:
    for value in values:
        if isinstance(value, torch.Tensor):
            gpu = gpu_of(value)
        elif isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
            gpu = _first_gpu(value)
        else:
            continue
        if gpu is not None:
            return gpu
    return None
