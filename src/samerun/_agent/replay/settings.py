"""Compares what steers an update (the optimizer's settings, clipping, a plateau scheduler), then follows the lead's."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun._agent import manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import clipping, flattened, steps, zero
from samerun._agent.replay import facts, printing, saved_bytes, saved_tensors, stage
from samerun._core.replay import METRIC, StepReport
from samerun._tensors import schedulers
from samerun._tensors.access import whole

# They choose a kernel, and not the rule.
_KERNELS = frozenset({"foreach", "fused", "capturable", "differentiable", "params"})
_CLIP_EPSILON = 1e-6

_own: list[tuple[dict[str, Any], str, Any]] = []
_clip: list[tuple[float, float]] = []
_is_clipping = False
_metrics: list[float] = []


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return float(value) if value.numel() == 1 else None
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, bool | int | float | str) else None


def _settings(optimizer: Optimizer, group: dict[str, Any]) -> dict[str, Any]:
    known = (key for key in group if (key in optimizer.defaults or key == "lr") and key not in _KERNELS)
    return {key: value for key in known if (value := _plain(group[key])) is not None}


def before_update(optimizer: Optimizer, report: StepReport, names: dict[int, str]) -> None:
    groups = optimizer.param_groups
    members = flattened.groups(optimizer)
    grouping = [[names[id(tensor)] for tensor in tensors if id(tensor) in names] for tensors in members]
    if grouping not in stage.report.groupings:
        stage.report.groupings.append(grouping)
    report.grouping = stage.report.groupings.index(grouping)
    report.settings = [_settings(optimizer, group) for group in groups]
    report.remembered = sum(
        bool(optimizer.state.get(tensor)) for tensor in steps.parameters_of(optimizer) or list(optimizer.state)
    )
    report.clip = _clip[0] if _clip else None
    facts.note("optimizer", type(optimizer).__name__, lambda: stage.here(steps.optimizer_built_at(optimizer)))
    facts.note("step", True)
    if stage.told.lead:
        saved_bytes.put_value(f"settings {report.turn}", [report.optimizer, grouping, report.settings])
        return
    kind, their_groups, their_settings = saved_bytes.get_value(f"settings {report.turn}")
    by_name = {name: given for group, given in zip(their_groups, their_settings, strict=True) for name in group}
    for group, held, own in zip(groups, grouping, report.settings, strict=True):
        for key, value in own.items() if kind == report.optimizer else [("lr", own.get("lr"))]:
            given = [by_name[name].get(key) for name in held if name in by_name]
            is_number = given and given[0] is not None and not isinstance(given[0], bool | str)
            if is_number and given[0] != value and all(other == given[0] for other in given) and key in group:
                _own.append((group, key, group[key]))
                group[key] = _like(group[key], given[0])


def _like(own: Any, given: Any) -> Any:
    if isinstance(own, Tensor):
        return torch.full_like(own, given)
    return tuple(given) if isinstance(given, list) else given


def _after_update(optimizer: Optimizer) -> None:
    for group, key, value in _own:
        group[key] = value
    _own.clear()
    _clip.clear()
    _metrics.clear()


def _limit(name: str, keyword: str) -> Call:
    def handler(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        global _is_clipping
        if _is_clipping:
            return call(*args, **kwargs)
        own = float(args[1] if len(args) > 1 else kwargs[keyword])
        limit = facts.note(f"clip {name}", own) if math.isfinite(own) else own
        if len(args) > 1:
            args = (args[0], limit, *args[2:])
        else:
            kwargs[keyword] = limit
        _is_clipping = True
        try:
            return call(*args, **kwargs)
        finally:
            _is_clipping = False

    return handler


def _note_clip(norm: Any, limit: float, by_norm: bool) -> None:
    if by_norm and limit and stage.is_compared():
        _clip.append((float(whole(norm)), limit))


@stage.unwatched
def _clip_for_zero(optimizer: Optimizer) -> None:
    """ZeRO would clip inside its step, after the gradients have been compared."""
    if (wrapper := zero.around(optimizer)) is None or not (wrapper.clip_grad > 0 and stage.is_compared()):
        return
    limit = facts.note("clip norm", float(wrapper.clip_grad))
    gradients = [tensor.grad for tensor in steps.trained_by(optimizer) if tensor.grad is not None]
    norm = math.hypot(*(saved_tensors.norm(whole(gradient)) for gradient in gradients))
    _clip.append((norm, limit))
    for gradient in gradients if norm + _CLIP_EPSILON > limit else ():
        saved_tensors.assign(gradient, whole(gradient) * (limit / (norm + _CLIP_EPSILON)))
    _own.append((vars(wrapper), "clip_grad", wrapper.clip_grad))
    wrapper.clip_grad = 0.0


def _plateau(call: Call, scheduler: Any, /, metrics: Any, *args: Any, **kwargs: Any) -> Any:
    """Both sides get one value, since rounding could decide whether it counts as an improvement."""
    with contextlib.suppress(TypeError, ValueError):
        own, name = float(metrics), f"metric {stage.turn()} {len(_metrics)}"
        printing.note(f"{METRIC} {own!r}")
        facts.note("plateau", {key: _plain(value) for key, value in schedulers.plateau_settings(scheduler).items()})
        facts.note(f"plateau step {len(_metrics) + 1}", True)
        if stage.told.lead:
            saved_bytes.put_value(name, own)
        elif (theirs := saved_bytes.get_value(name)) is not None or _metrics:
            metrics = _metrics[-1] if theirs is None else theirs
        _metrics.append(float(metrics))
    return call(scheduler, metrics, *args, **kwargs)


def install() -> None:
    steps.gradients_ready.connect(_clip_for_zero)
    steps.stepped.connect(_after_update)
    clipping.clipped.connect(_note_clip)
    for target in (*manifest.CLIPPING_BY_NORM, "torch.nn.utils.clip_grad:_clip_grads_with_norm_"):
        intercept(target, Layer.REPLAY, _limit("norm", "max_norm"))
    intercept("torch.nn.utils.clip_grad:clip_grad_value_", Layer.REPLAY, _limit("value", "clip_value"))
    intercept("torch.optim.lr_scheduler:ReduceLROnPlateau.step", Layer.REPLAY, _plateau)
