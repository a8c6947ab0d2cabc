"""Runs the script in float32: under bfloat16, rounding alone is as large as a wrongly weighted loss."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from samerun._agent import manifest
from samerun._agent.emulation.gpu import switch
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import steps
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import position
from samerun._agent.replay import stage
from samerun._tensors.access import has_memory

_NARROW = (torch.float16, torch.bfloat16)

# The storages that the script takes to be in 16 bits.
_would_be_narrow: ByIdentity[bool] = ByIdentity()


def _note(how: str) -> None:
    if how not in stage.report.arithmetic:
        stage.report.arithmetic[how] = stage.here()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value in _NARROW:
        stage.note(stage.report.neutralised, "casts to 16 bits")
        _note(f"casts to {_name(value)}")
        return torch.float32
    return value


def _cast(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return call(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})


def _dtype_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)), None)


def _convert(call: Call, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A cast that would have changed the type would have made a copy, as of master weights."""
    made, asked = _cast(call, tensor, *args, **kwargs), _dtype_in(args, kwargs)
    if not (has_memory(tensor) and has_memory(made) and made.is_floating_point()):
        return made
    was_narrow = tensor.untyped_storage() in _would_be_narrow
    is_narrow = was_narrow if asked is None else asked in _NARROW
    if is_narrow != was_narrow and made.untyped_storage() is tensor.untyped_storage():
        made = made.clone()
    if is_narrow:
        _would_be_narrow[made.untyped_storage()] = True
    return made


def _float(call: Call, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return _convert(lambda tensor, dtype: call(tensor, *args, **kwargs), tensor, torch.float32)


def _narrow(dtype: torch.dtype, call: Call, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    return tensor.to(dtype)


def _autocast(
    call: Call, context: Any, /, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kwargs: Any
) -> Any:
    if enabled:
        stage.note(stage.report.neutralised, "autocast")
        narrow = dtype or torch.get_autocast_dtype(device_type)
        if narrow in _NARROW and (device_type != "cuda" or switch.on or switch.present):
            _note(f"autocast to {_name(narrow)}")
    return call(context, device_type, dtype, False, *args, **kwargs)


def _policy(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if "mp_policy" in kwargs:
        stage.note(stage.report.neutralised, "FSDP's mixed precision")
        if (narrow := getattr(kwargs.pop("mp_policy"), "param_dtype", None)) in _NARROW:
            _note(f"FSDP's parameters in {_name(narrow)}")
    return call(*args, **kwargs)


def _flat_policy(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if (policy := kwargs.pop("mixed_precision", None)) and policy.param_dtype in _NARROW:
        stage.note(stage.report.neutralised, "FSDP's mixed precision")
        _note(f"FSDP's parameters in {_name(policy.param_dtype)}")
    return call(*args, **kwargs)


def _deepspeed(call: Call, config: Any, /, param_dict: dict[str, Any]) -> Any:
    narrow = ("fp16", "bf16", "bfloat16", "torch_autocast")
    for name in (name for name in narrow if param_dict.get(name, {}).get("enabled") is True):
        stage.note(stage.report.neutralised, "DeepSpeed's mixed precision")
        _note(f"DeepSpeed's {name}")
    left_out = (*narrow, "communication_data_type", "data_types")
    return call(config, {name: value for name, value in param_dict.items() if name not in left_out})


def _wide(tensor: Any) -> Any:
    return tensor.to(tensor.dtype) if isinstance(tensor, Tensor) and tensor.dtype in _NARROW else tensor


def _make(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    made = _wide(_cast(call, *args, **kwargs))
    if _dtype_in(args, kwargs) in _NARROW and has_memory(made):
        _would_be_narrow[made.untyped_storage()] = True
    return made


def _register(call: Call, module: nn.Module, /, name: str, *args: Any, **kwargs: Any) -> Any:
    call(module, name, *args, **kwargs)
    _widen_in_place(module._parameters.get(name, module._buffers.get(name)))


def _widen_in_place(tensor: Tensor | None) -> None:
    """Ties and optimizers keep hold of it."""
    if tensor is not None and tensor.dtype in _NARROW:
        tensor.data = _wide(tensor.data)


def _parameter(call: Call, cls: type, /, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    return call(cls, _wide(data), *args, **kwargs)


def _widen_inputs(forward: steps.Forward) -> None:
    """Samples may have been read in 16 bits, or a whole model unpickled."""
    for _, tensor in forward.inputs:
        _widen_in_place(tensor)
    if not position().steps:
        for held in forward.model.tensors():
            _widen_in_place(held.tensor)


def _widen_weights() -> None:
    """All that would meet such a weight must be as wide."""
    for target in manifest.MAKING_TENSORS:
        intercept(target, Layer.REPLAY, _make)
    intercept("torch:Tensor.type", Layer.REPLAY, _convert)
    intercept("torch:Tensor.float", Layer.REPLAY, _float)
    intercept("torch:set_default_dtype", Layer.REPLAY, _cast)
    intercept("torch.nn.parameter:Parameter.__new__", Layer.REPLAY, _parameter)
    intercept("torch.nn:Module.register_buffer", Layer.REPLAY, _register)
    steps.forward_begins.connect(_widen_inputs)


def install() -> None:
    if stage.told.widens:
        _widen_weights()
    intercept("torch.amp.autocast_mode:autocast.__init__", Layer.REPLAY, _autocast)
    intercept("torch:Tensor.to", Layer.REPLAY, _convert if stage.told.widens else _cast)
    intercept("torch:Tensor.half", Layer.REPLAY, functools.partial(_narrow, torch.float16))
    intercept("torch:Tensor.bfloat16", Layer.REPLAY, functools.partial(_narrow, torch.bfloat16))
    intercept("deepspeed.runtime.config:DeepSpeedConfig._initialize_params", Layer.REPLAY, _deepspeed)
    intercept(f"{manifest.FSDP1}.__init__", Layer.REPLAY, _flat_policy)
    intercept("torch.distributed.fsdp._fully_shard._fully_shard:fully_shard", Layer.REPLAY, _policy)
    torch.nn.parameter.UninitializedTensorMixin._allowed_methods.extend([torch.Tensor.to, torch.Tensor.half])  # type: ignore[attr-defined]
