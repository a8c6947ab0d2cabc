"""`bf16`: autocast the model, and hand float32 back to a script that expects it.

The thread's autocast flags are set directly, since an outer layer may be turning `torch.autocast` off.
"""

import copy
import dataclasses
from typing import Any

import torch
from torch.utils._pytree import tree_map

from samerun._agent.emulation.precision import policy, scope
from samerun._agent.hooks.intercept import Call, Layer, intercept

# Products that a script may write outside any module: similarities in a loss, or a model made of bare tensors.
_FUNCTIONS = (
    *(f"torch:{name}" for name in ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum")),
    *(f"torch:Tensor.{name}" for name in ("__matmul__", "matmul", "mm", "bmm")),
    *(f"torch.nn.functional:{name}" for name in ("linear", "conv1d", "conv2d", "conv3d")),
    "torch.nn.functional:scaled_dot_product_attention",
)

Flags = tuple[bool, torch.dtype, bool]


def install() -> None:
    scope.install()
    policy.install()
    intercept("torch.nn.modules.module:Module._call_impl", Layer.PRECISION, _call_module)
    for target in _FUNCTIONS:
        intercept(target, Layer.PRECISION, _call_function)
    # At the outermost layer, to hear what the script itself asks for.
    intercept("torch.amp.autocast_mode:autocast.__init__", Layer.RECORDER, _note_wish)
    intercept("torch.amp.autocast_mode:autocast.__enter__", Layer.PRECISION, _enter)
    intercept("torch.amp.autocast_mode:autocast.__exit__", Layer.PRECISION, _exit)


def _flags() -> Flags:
    return torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), scope.inside.model


def _set(flags: Flags) -> None:
    enabled, dtype, scope.inside.model = flags
    torch.set_autocast_enabled("cpu", enabled)
    torch.set_autocast_dtype("cpu", dtype)


def _call_module(call: Call, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if scope.starts_model(module):
        return _autocast(call, (module, *args), kwargs)
    return call(module, *args, **kwargs)


def _call_function(call: Call, *args: Any, **kwargs: Any) -> Any:
    if not scope.inside.model and torch.is_grad_enabled() and not scope.exempt():
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        if any(tensor.requires_grad for tensor in tensors):
            return _autocast(call, args, kwargs)
    return call(*args, **kwargs)


def _autocast(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    before = _flags()
    _set((True, torch.bfloat16, True))
    try:
        return _widen(call(*args, **kwargs))
    finally:
        _set(before)
        torch.clear_autocast_cache()


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype == torch.bfloat16 else value
    if isinstance(value, dict | list | tuple):
        return tree_map(lambda leaf: leaf if leaf is value else _widen(leaf), value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(value, field.name, _widen(getattr(value, field.name)))
    return value


def _note_wish(call: Call, region: Any, *args: Any, **kwargs: Any) -> None:
    region._samerun_wanted = args[2] if len(args) > 2 else kwargs.get("enabled", True)
    region._samerun_outside = []
    call(region, *args, **kwargs)


def _enter(call: Call, region: Any) -> Any:
    """Within the model, `enabled=False` guards a delicate step. Around it, it is the script's switch for autocast."""
    if not hasattr(region, "_samerun_wanted"):  # Made before the emulation began.
        return call(region)
    region._samerun_outside.append(_flags())
    entered = call(region)
    wanted = bool(region._samerun_wanted)
    _set((wanted, torch.bfloat16, wanted or scope.inside.model))
    return entered


def _exit(call: Call, region: Any, *failure: Any) -> Any:
    try:
        return call(region, *failure)
    finally:
        if hasattr(region, "_samerun_wanted"):
            _set(region._samerun_outside.pop())
