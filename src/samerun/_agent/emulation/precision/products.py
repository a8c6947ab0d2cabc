"""Matrix products and convolutions as matrix hardware does them: short operands, float32 sums.

Linear layers, attention, recurrent layers and their gradients all come down to these operators.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from samerun._agent.emulation.precision import kernels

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


def round_float32(choose: Chooser) -> None:
    global _choose
    _choose = choose
    install()


@functools.cache
def install() -> None:
    """Multiply 16-bit tensors through float32, which most CPUs also do many times faster."""
    for name, positions in _OPERANDS.items():
        for operator in kernels.overloads(name):
            kernels.register(operator, _KEY.name, functools.partial(_multiply, positions))


def _multiply(positions: tuple[int, ...], operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    global emulated
    run = functools.partial(operator.redispatch, keys.remove(_KEY))
    operands = [args[position] for position in positions]
    dtype = operands[0].dtype
    if not all(operand.is_cpu and operand.layout == torch.strided and operand.dtype == dtype for operand in operands):
        return run(*args, **kwargs)
    if dtype in HALVES and operator._overloadname == "default" and not operator._schema.is_mutable:
        emulated += 1
        return kernels.cast(run(*kernels.cast(args, (dtype,), torch.float32), **kwargs), (torch.float32,), dtype)
    rounding = _choose(operands) if _choose and dtype == torch.float32 else None
    if rounding is None:
        return run(*args, **kwargs)
    emulated += 1
    result = run(*(rounding(arg) if place in positions else arg for place, arg in enumerate(args)), **kwargs)
    if operator is torch.ops.aten.convolution_backward.default and result[2] is not None:
        # The bias's gradient is a sum with no product in it.
        return *result[:2], args[0].sum([0, *range(2, args[0].dim())])
    return result
