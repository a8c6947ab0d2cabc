"""Writes one call as a script that needs nothing but torch and the device's own package."""

import contextlib
import inspect
import math
import os
import platform
import shlex
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samerun._agent.operators.calls import Call, Operand, Slot, mapped
from samerun._agent.operators.judging import Wrong
from samerun._core.operators import FAILURE, SIGNATURE, Script
from samerun._tensors.access import raw_bytes

_LONGEST_LIST = 64
_VARIABLES = (
    *("PJRT_DEVICE", "TPU_SKIP_MDS_QUERY", "XLA_FLAGS", "XLA_USE_BF16", "XLA_DOWNCAST_BF16"),
    *("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_MPS_FAST_MATH"),
)
_ADDED_BY_XLA = "--xla_cpu_enable_fast_math=false"
_START_XLA = 'torch.zeros(1, device="xla")  # Autograd counts the devices once, at the first backward pass.'
# As in the replay, products are computed in full.
_SET_UP = {
    "cuda": "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False",
    "tpu": 'torch_xla.backends.set_mat_mul_precision("highest")',
}


class _Code(str):
    __repr__ = str.__str__


def describe(call: Call) -> str:
    """With each tensor's type and shape, and none of its values."""

    def shape(number: int) -> str:
        operand = call.operands[number]
        kind = str(operand.values.dtype).removeprefix("torch.")
        return f"{'trained ' * operand.requires_grad}{kind}{list(operand.values.shape)}"

    return _expression(call, shape).removeprefix(call.name.rpartition(".")[0] + ".")


def standalone(call: Call, wrong: Wrong, device: torch.device) -> Script:
    given = {name: os.environ.get(name, "").replace(_ADDED_BY_XLA, "").strip() for name in _VARIABLES}
    variables = {name: value for name, value in given.items() if value}
    packages = ["torch", *([f"torch_{device.type}"] * (f"torch_{device.type}" in sys.modules))]
    real = [f"x{number}" for number, operand in enumerate(call.operands) if operand.recipe is None]
    what = "result" if wrong.key[1] is None else "gradient"
    set_up = _SET_UP.get("tpu" if device.type == "xla" and variables.get("PJRT_DEVICE") == "TPU" else device.type)
    with_them = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    close = f"rtol=0, atol={_rounded_up(wrong.tolerance)}, equal_nan=True, check_dtype=False"
    comments = [
        f"{SIGNATURE} {call.name} gives a wrong {what} on {device.type}.",
        f"Versions: {', '.join(_versions(packages, device))}.",
        *([f"Run with {with_them}"] * bool(variables)),
        f"HOLDS YOUR DATA: {', '.join(real)} came from your run." if real else "All inputs are made up.",
    ]
    lines = [
        *(f"# {' '.join(comment.splitlines())}" for comment in comments),
        *(f"import {package}" for package in packages),
        *filter(None, [set_up]),
        *([_START_XLA] * (device.type == "xla" and wrong.key[1] is not None)),
        "\n",
        "def run(device, dtype):",
        *(f"    {line}" for line in _body(call, wrong)),
        "\n",
        'true = run("cpu", torch.float64)',
        f'torch.testing.assert_close(run("cpu", torch.float32), true, {close})',
        f'found = run("{device.type}", torch.float32)',
        f'print("{device.type}:", found, "float64 on the CPU:", true, sep="\\n")',
        f'torch.testing.assert_close(found, true, {close}, msg="{device.type} {FAILURE}")',
    ]
    return Script("\n".join(lines) + "\n", bool(real), sys.executable, variables)


def _rounded_up(tolerance: float) -> str:
    return f"{tolerance * 1.05:.2g}"


def _versions(packages: list[str], device: torch.device) -> list[str]:
    found = [f"{name} {getattr(sys.modules[name], '__version__', '(unknown)')}" for name in packages]
    if device.type == "cuda":
        found += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
        found.append(torch.cuda.get_device_name(device))
    return [*found, f"Python {platform.python_version()}", platform.platform(terse=True)]


def _body(call: Call, wrong: Wrong) -> list[str]:
    lines = [f"x{number} = {_placed(operand)}" for number, operand in enumerate(call.operands)]
    if not call.with_gradients:
        lines.append("torch.set_grad_enabled(False)")
    prefix = "y" if call.in_place and call.with_gradients else "x"
    lines += [f"y{number} = x{number}.clone()" for number in range(len(call.operands)) if prefix == "y"]
    made = _expression(call, lambda number: f"{prefix}{number}")
    path, differentiated = wrong.key
    picked = "".join(f"[{index}]" for index in path.split(".") if index)
    if call.in_place:
        lines += [made, f"out = {_written(call.args[0], lambda number: f'{prefix}{number}')}{picked}"]
    else:
        lines.append(f"out = {made}{picked}")
    if differentiated is None:
        return [*lines, "return out.detach().cpu()"]
    backward = "out.backward(torch.arange(out.numel()).float().cos().view(out.shape).to(out))"
    return [*lines, backward, f"return x{differentiated}.grad.to_dense().cpu()"]


def _placed(operand: Operand) -> str:
    values = operand.recipe or _literal(operand.values)
    where = ["device"] * operand.on_device + ["dtype"] * (operand.values.dtype is torch.float32)
    moved = f".to({', '.join(where)})" if where else ""
    grouped = values if values.startswith("torch.") else f"({values})"
    return grouped + moved + ".requires_grad_()" * operand.requires_grad


def _literal(values: Tensor) -> str:
    if values.numel() <= _LONGEST_LIST:
        made = f"torch.tensor({_written(values.reshape(-1).tolist(), str)}, dtype={values.dtype})"
    else:
        made = f'torch.frombuffer(bytearray.fromhex("{raw_bytes(values).hex()}"), dtype={values.dtype})'
    made += f".view({tuple(values.shape)})"
    if values.is_contiguous():
        return made
    # Some kernels are only wrong on a tensor that is not contiguous.
    return f"torch.empty_strided({tuple(values.shape)}, {values.stride()}, dtype={values.dtype}).copy_({made})"


def _expression(call: Call, operand: Callable[[int], str]) -> str:
    args, kwargs = _without_defaults(call)
    parts = [_written(value, operand) for value in args]
    parts += [f"{name}={_written(value, operand)}" for name, value in kwargs.items()]
    return f"{call.name}({', '.join(parts)})"


def _without_defaults(call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A function that is written in Python passes all its arguments on, given or not."""
    with contextlib.suppress(ValueError, TypeError):
        known = inspect.signature(call.function).parameters
        return call.args, {
            name: value for name, value in call.kwargs.items() if name not in known or value != known[name].default
        }
    return call.args, call.kwargs


def _written(value: Any, operand: Callable[[int], str]) -> str:
    def code(leaf: Any) -> Any:
        if isinstance(leaf, Slot):
            return _Code(operand(leaf.number))
        if isinstance(leaf, torch.device) or leaf is torch.float32:
            return _Code("dtype" if leaf is torch.float32 else "device")
        if isinstance(leaf, float):
            return float(leaf) if math.isfinite(leaf) else _Code(f'float("{leaf}")')
        return leaf

    return repr(mapped(value, code))
