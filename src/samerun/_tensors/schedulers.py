"""Reads learning-rate schedulers and the optimizers under them. Nothing here moves the script's own."""

import contextlib
import copy
import itertools
import math
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

_DEEPEST = 8
# Their rate is a function of the count alone.
_MEMORYLESS = (lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_PLATEAU_SETTINGS = ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown")


def innermost(optimizer: Any) -> Optimizer | None:
    """The optimizer under a framework's wrappers, which steps only when the weights change."""
    found = None
    for _ in range(_DEEPEST):
        found = optimizer if isinstance(optimizer, Optimizer) else found
        inner = getattr(optimizer, "optimizer", None)
        optimizer = getattr(optimizer, "_optimizer", None) if inner is None else inner
    return found


def unwrapped(scheduler: Any) -> Any:
    return getattr(scheduler, "scheduler", scheduler)


def rates_of(optimizer: Any) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def ticks(scheduler: Any) -> float | None:
    """How often it has been stepped. None for no scheduler, or one that does not count."""
    return getattr(scheduler, "last_epoch", None)


def follows_a_metric(scheduler: Any) -> bool:
    return "Plateau" in type(scheduler).__name__


def plateau_settings(scheduler: Any) -> dict[str, Any]:
    given = {name: getattr(scheduler, name, None) for name in _PLATEAU_SETTINGS}
    return {**given, "min_lr": sorted(set(getattr(scheduler, "min_lrs", ())))}


def is_memoryless(scheduler: Any) -> bool:
    """Whether its count may be set forward, without making the ticks in between."""
    return type(scheduler) in _MEMORYLESS


def forecast(scheduler: Any, optimizer: Optimizer, count: int) -> list[float]:
    """The first group's next rates, from a copy. Empty for a scheduler that a copy would not keep apart."""
    if type(scheduler).__module__ != lr_scheduler.__name__ or hasattr(scheduler, "_schedulers"):
        return []
    twin, rates = copy.copy(scheduler), []
    groups = [{**group, "lr": rate} for group, rate in zip(optimizer.param_groups, rates_of(optimizer), strict=True)]
    twin.optimizer, twin._step_count = types.SimpleNamespace(param_groups=groups), 2
    # It may run out, need a metric, or call a function of the user's that was not made for these ticks.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(count):
            twin.step()
            rates.append(rates_of(twin.optimizer)[0])
    return rates


@dataclass(frozen=True)
class Horizon:
    """The position at which a schedule has decayed. `is_final` if it is of no use past that."""

    position: int
    is_final: bool


def horizon(scheduler: Any, limit: float) -> Horizon | None:
    """None for a schedule with no end: a constant, a step decay, restarts, or a kind that is not known here."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return Horizon(scheduler.total_steps, True)
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        # Going on into the next period is a known way to get a cyclic schedule.
        return Horizon(scheduler.T_max, False)
    if isinstance(scheduler, lr_scheduler.PolynomialLR):
        return Horizon(scheduler.total_iters, True)
    if isinstance(scheduler, lr_scheduler.LinearLR) and scheduler.end_factor < scheduler.start_factor:
        return Horizon(scheduler.total_iters, scheduler.end_factor == 0)
    if isinstance(scheduler, lr_scheduler.SequentialLR) and (last := horizon(scheduler._schedulers[-1], limit)):
        return Horizon(last.position + max(scheduler._milestones, default=0), last.is_final)
    if isinstance(scheduler, lr_scheduler.LambdaLR):
        try:
            # A callable object may keep a state.
            return _search(copy.copy(scheduler.lr_lambdas[0]), limit)
        except Exception:
            return None
    return None


def _search(factor: Callable[[int], float], limit: float) -> Horizon | None:
    """Where a smooth decay first reaches its lowest value, if that is before `limit`."""

    def value(position: int) -> float:
        try:
            return float(factor(position))
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError):
            return float("nan")

    positions = sorted({round(1.02**power) for power in range(math.ceil(math.log(limit, 1.02)))})
    values = [value(position) for position in positions]
    peak = next((index for index, (now, then) in enumerate(itertools.pairwise(values)) if then < now), len(values))
    end = peak
    while end + 1 < len(values) and 0 < values[end] > values[end + 1]:
        end += 1
    # A step decay has too few slopes. One that only nears zero goes on for ever, or until it underflows.
    if end - peak < 4 or end + 1 == len(values) or 0 < values[end - 3] < 1e-6 * values[peak]:
        return None
    restarts = values[end + 1] - values[end] > 0.1 * values[peak]
    if restarts or values[end] > 0.5 * values[peak]:
        return None
    return Horizon(positions[end], is_final=not any(later > 0 for later in values[end:]))
