"""The calls that put a tensor on a GPU. They are watched even while the stand-in is off."""

from typing import Any

import torch

from samerun._agent.emulation.gpu import devices, switch
from samerun._agent.hooks.intercept import Call, Layer, intercept

# Not `zeros_like` and its kin: tensor subclasses recognise those by identity, which a wrapper would break.
_FACTORIES = """
    arange as_tensor asarray bartlett_window blackman_window empty empty_strided eye full hamming_window hann_window
    kaiser_window linspace logspace normal ones rand randint randn randperm scalar_tensor sparse_coo_tensor
    sparse_csr_tensor tensor tril_indices triu_indices zeros Tensor.new_empty Tensor.new_full Tensor.new_ones
    Tensor.new_tensor Tensor.new_zeros
""".split()  # noqa: SIM905


def install() -> None:
    for name in _FACTORIES:
        intercept(f"torch:{name}", Layer.STAND_IN, make)
    handlers: dict[str, Call] = {
        "torch:Tensor.to": _to,
        "torch:Tensor.cuda": _cuda,
        "torch.nn.modules.module:Module.to": _to,
        "torch.nn.modules.module:Module.to_empty": make,
        "torch.utils._device:DeviceContext.__init__": _default_device,
        "torch.serialization:default_restore_location": _restore,
        "torch.storage:_StorageBase.cuda": _storage_cuda,
        "torch.jit._serialization:load": _load_scripted,
    }
    for target, handler in handlers.items():
        intercept(target, Layer.STAND_IN, handler)
    if not switch.present:
        intercept("torch:Tensor.pin_memory", Layer.STAND_IN, _pin)


def keep_recognisable() -> None:
    """Lazy modules know these methods by identity, and must know them both wrapped and bare."""
    methods = torch.nn.parameter.UninitializedTensorMixin._allowed_methods  # type: ignore[attr-defined]
    methods.extend([torch.Tensor.to, torch.Tensor.cuda])


def make(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs:
        translate_options(kwargs)
    return call(*args, **kwargs)


def translate_options(kwargs: dict[str, Any]) -> None:
    if kwargs.get("device") is not None:
        kwargs["device"] = devices.translate(kwargs["device"], "a tensor on {!r}")
    if kwargs.get("pin_memory") and _cannot_pin() and switch.ask("pinned memory"):
        kwargs["pin_memory"] = False


def _to(call: Call, moved: Any, /, *args: Any, **kwargs: Any) -> Any:
    if args:
        args = (devices.translate(args[0], ".to({!r})"), *args[1:])
    elif "device" in kwargs:
        kwargs["device"] = devices.translate(kwargs["device"], ".to({!r})")
    return call(moved, *args, **kwargs)


def _cuda(call: Call, tensor: torch.Tensor, /, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    gpu = devices.gpu_named("cuda" if device is None else device)
    if gpu is None or not switch.ask(".cuda()"):
        return call(tensor, device, non_blocking, **kwargs)
    return tensor.to(devices.substitute(gpu), **kwargs)


def _cannot_pin() -> bool:
    return not switch.present and torch._C._get_accelerator().type in ("cpu", "cuda")


def _pin(call: Call, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if _cannot_pin() and switch.ask(".pin_memory()"):
        return tensor.clone()
    return call(tensor, *args, **kwargs)


def _default_device(call: Call, context: Any, device: Any) -> None:
    call(context, devices.translate(device, "the default device {!r}"))


def _restore(call: Call, storage: Any, location: Any) -> Any:
    gpu = devices.missing(location)
    if gpu is None or not switch.ask(f"a checkpoint loaded onto {location!r}"):
        return call(storage, location)
    if switch.present:
        return call(storage, str(devices.substitute(gpu)))
    devices.put(storage, gpu)
    return storage


def _storage_cuda(call: Call, storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    """The form in `map_location=lambda storage, _: storage.cuda(gpu)`."""
    gpu = devices.missing("cuda" if device is None else device)
    if gpu is None:
        return call(storage, device, non_blocking)
    return torch.serialization.default_restore_location(storage.clone(), f"cuda:{gpu}")


def _load_scripted(call: Call, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return call(f, devices.translate(map_location, "a model loaded onto {!r}"), *args, **kwargs)
