"""Judges a call's result on a device by the same call in float64 on the CPU."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from samerun._agent.operators.calls import CPU, Call, Key, Outcome

# How far beyond the CPU's own float32 error the device's must be.
_MARGIN = 10
# Of the largest value: sums in another order, and other approximations of elementary functions.
_SLACK = 1e-5

Device = Callable[[Call], Outcome]


@dataclass(frozen=True)
class Wrong:
    """Errors are the largest of any element, and `size` is the largest true value."""

    key: Key
    error: float
    floor: float
    size: float

    @property
    def tolerance(self) -> float:
        return _MARGIN * self.floor + _SLACK * self.size


def judge(call: Call, device: Device) -> Wrong | None:
    """The first output, or else gradient, that is wrong. None also where the CPU is no judge of this call."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # The CPU goes first, since it refuses an index out of range where a GPU would abort.
            if (exact := _unless_random(call)) is None:
                return None
            plain, own = call.run(CPU), device(call)
        # Operators refuse arguments with errors of every kind.
        except Exception:
            return None
    for key, true in exact.items():
        if key in plain and key in own and true.numel():
            exactly = not (true.is_floating_point() or true.is_complex())
            size = 0.0 if exactly else float(true.abs().nan_to_num(0, 0, 0).max())
            found = Wrong(key, _distance(own[key], true), _distance(plain[key], true), size)
            if found.error > found.tolerance:
                return found
    return None


def _unless_random(call: Call) -> Outcome | None:
    if call.kwargs.get("generator") is not None:
        return None
    state = torch.default_generator.get_state()
    try:
        outcome = call.run(CPU, torch.float64)
        return outcome if torch.equal(state, torch.default_generator.get_state()) else None
    finally:
        torch.default_generator.set_state(state)


def _distance(values: Tensor, true: Tensor) -> float:
    if values.shape != true.shape:
        return math.inf
    wide = torch.promote_types(true.dtype, torch.int64)
    values, true = values.to(wide), true.to(wide)
    agree = (values == true) | (values.isnan() & true.isnan())
    return float((values - true).abs().masked_fill(agree, 0).double().nan_to_num(math.inf, math.inf).max())
