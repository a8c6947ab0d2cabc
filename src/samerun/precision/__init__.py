"""Run a float32 program on the CPU in an accelerator's arithmetic, forward and backward.

- `bf16`: CUDA's autocast to bfloat16, around each outermost module and wherever the script autocasts.
- `tf32`: the operands of matrix products and convolutions keep 10 bits of mantissa.
- `tpu`: those operands are rounded to bfloat16.

Sums of products accumulate in float32. Data preparation and the optimizer's own arithmetic stay exact.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from samerun.errors import SamerunError
from samerun.inject.imports import when_imported
from samerun.inject.intercept import together

__all__ = ["ARITHMETICS", "emulated_products", "install"]

ARITHMETICS = ("bf16", "tf32", "tpu")


def install(options: Mapping[str, Any]) -> None:
    """Emulate `options["arithmetic"]` in this process."""
    arithmetic = options.get("arithmetic")
    if arithmetic not in ARITHMETICS:
        raise SamerunError(f"cannot emulate the arithmetic {arithmetic!r}: choose one of {', '.join(ARITHMETICS)}")

    def attach(torch: ModuleType) -> None:
        from samerun.precision import mixed, rounded

        with together():
            if arithmetic == "bf16":
                mixed.install()
            else:
                rounded.install(arithmetic)

    when_imported("torch", attach)


def emulated_products() -> int:
    """How many products ran at reduced precision so far. With none, equal results say nothing about precision."""
    from samerun.precision import products

    return products.emulated
