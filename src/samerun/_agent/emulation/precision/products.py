"""Matrix products and convolutions as matrix hardware does them: short operands, float32 sums.

Linear layers, attention, recurrent layers and their gradients all come down to these operators. They get Python
kernels in the dispatcher: unlike a mode, a kernel serves every thread, the backward pass and TorchScript.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from samerun._agent.hooks.intercept import original

# Its kernels last as long as it does.
_library = torch.library.Library("aten", "IMPL")


# Given a product's float32 operands, the rounding to apply to them, if any.
Chooser = Callable[[Sequence[torch.Tensor]], Callable[[torch.Tensor], torch.Tensor] | None]

HALVES = (torch.bfloat16, torch.float16)

# The positions of the arguments that are multiplied. A bias is added at full precision.
_OPERANDS = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "convolution"], (0, 1)),
    **dict.fromkeys(["addmm", "addmm_", "addbmm", "addbmm_", "baddbmm", "baddbmm_", "addmv", "addmv_"], (1, 2)),
    "convolution_backward": (0, 1, 2),
}
# Every call passes this key, below autograd and dispatch modes, and these operators have no use for it.
_KEY = torch._C.DispatchKey.BackendSelect

emulated = 0
_choose: Chooser | None = None


def overloads(name: str) -> Iterator[Any]:
    """The dispatcher's forms of `aten::name`; none where this version of PyTorch lacks it."""
    packet = getattr(torch.ops.aten, name, None)
    for form in packet.overloads() if packet is not None else ():
        operator = getattr(packet, form)
        if torch._C._dispatch_has_kernel(operator.name()):
            yield operator


def register(operator: Any, key: str, kernel: Callable[..., Any]) -> None:
    """Run `kernel(operator, keys, *args, **kwargs)` when the dispatcher reaches `key`."""

    def unobserved(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return kernel(operator, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Replacing a built-in kernel is the purpose.
        _library.impl(operator, unobserved, key, with_keyset=True)


def cast(value: Any, source: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    """`value`, or each item of a list, as `target` if it is a CPU tensor of a `source` type."""
    if isinstance(value, torch.Tensor):
        # The replay widens every cast to 16 bits.
        return original(torch.Tensor.type)(value, target) if value.dtype in source and value.is_cpu else value
    if isinstance(value, list | tuple):
        return type(value)(map(functools.partial(cast, source=source, target=target), value))
    return value


def round_float32(choose: Chooser) -> None:
    global _choose
    _choose = choose
    install()


@functools.cache
def install() -> None:
    """Multiply 16-bit tensors through float32, which most CPUs also do many times faster."""
    for name, positions in _OPERANDS.items():
        for operator in overloads(name):
            register(operator, _KEY.name, functools.partial(_multiply, positions))


def _multiply(positions: tuple[int, ...], operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    global emulated
    run = functools.partial(operator.redispatch, keys.remove(_KEY))
    operands = [args[position] for position in positions]
    dtype = operands[0].dtype
    if not all(operand.is_cpu and operand.layout == torch.strided and operand.dtype == dtype for operand in operands):
        return run(*args, **kwargs)
    if dtype in HALVES and operator._overloadname == "default" and not operator._schema.is_mutable:
        emulated += 1
        return cast(run(*cast(args, (dtype,), torch.float32), **kwargs), (torch.float32,), dtype)
    rounding = _choose(operands) if _choose and dtype == torch.float32 else None
    if rounding is None:
        return run(*args, **kwargs)
    emulated += 1
    result = run(*(rounding(arg) if place in positions else arg for place, arg in enumerate(args)), **kwargs)
    if operator is torch.ops.aten.convolution_backward.default and result[2] is not None:
        # The bias's gradient is a sum with no product in it.
        return *result[:2], args[0].sum([0, *range(2, args[0].dim())])
    return result
