"""CUDA's autocast, gradient scaler and optimizer options, done by the CPU's."""

from typing import Any

import torch

from samerun._agent.emulation.gpu import switch
from samerun._agent.hooks.intercept import Call, Layer, intercept


def install() -> None:
    if not switch.on:
        return
    intercept("torch.amp.autocast_mode:autocast.__init__", Layer.STAND_IN, _make_region)
    intercept("torch.amp.autocast_mode:autocast.__enter__", Layer.STAND_IN, _enter)
    intercept("torch.amp.autocast_mode:autocast.__exit__", Layer.STAND_IN, _exit)
    intercept("torch.amp.autocast_mode:_cast", Layer.STAND_IN, _cast_inputs)
    intercept("torch.amp.grad_scaler:GradScaler.__init__", Layer.STAND_IN, _make_scaler)
    intercept("torch.optim.optimizer:_get_capturable_supported_devices", Layer.STAND_IN, _capturable_on_cpu)


def _make_region(
    call: Call, region: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kwargs: Any
) -> None:
    """torch would warn of the missing GPU, and turn it off."""
    for_gpu = device_type == "cuda"
    call(region, device_type, dtype, enabled and not for_gpu, *args, **kwargs)
    if for_gpu:
        region._enabled = enabled


def _enter(call: Call, region: Any) -> Any:
    if region._enabled:
        from samerun._agent.emulation.precision import policy

        policy.install()
    entered = call(region)
    if region.device == "cuda":
        region._samerun_cpu = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        _set_cpu_autocast(region._enabled, region.fast_dtype)
    return entered


def _exit(call: Call, region: Any, *failure: Any) -> Any:
    if outside := vars(region).pop("_samerun_cpu", None):
        _set_cpu_autocast(*outside)
    return call(region, *failure)


def _set_cpu_autocast(enabled: bool, dtype: torch.dtype) -> None:
    # Scripts pass float32 to mean "off", which the CPU's autocast refuses.
    torch.set_autocast_enabled("cpu", enabled and dtype != torch.float32)
    torch.set_autocast_dtype("cpu", dtype)


def _cast_inputs(call: Call, value: Any, device_type: str, dtype: torch.dtype) -> Any:
    """For `custom_fwd(cast_inputs=...)`."""
    return call(value, "cpu" if device_type == "cuda" else device_type, dtype)


def _make_scaler(call: Call, scaler: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    call(scaler, "cpu" if str(device).startswith("cuda") else device, *args, **kwargs)


def _capturable_on_cpu(call: Call, *args: Any, **kwargs: Any) -> list[str]:
    return [*call(*args, **kwargs), "cpu"]
