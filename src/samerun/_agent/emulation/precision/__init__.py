"""Run a float32 program on the CPU in an accelerator's arithmetic, forward and backward.

- `bf16`: CUDA's autocast to bfloat16, around each outermost module and wherever the script autocasts.
- `tf32`: the operands of matrix products and convolutions keep 10 bits of mantissa.
- `tpu`: those operands are rounded to bfloat16.

Sums of products accumulate in float32. Data preparation and the optimizer's own arithmetic stay exact.
"""

from samerun._agent.hooks.intercept import together
from samerun._core.jobs import Arithmetic


def install(arithmetic: Arithmetic) -> None:
    from samerun._agent.emulation.precision import mixed, rounded

    with together():
        if arithmetic == "bf16":
            mixed.install()
        else:
            rounded.install(arithmetic)
