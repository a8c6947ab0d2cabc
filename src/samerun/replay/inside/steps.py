"""Compares each step's gradients and update with the lead's, and keeps the run on the lead's path.

After the comparison a run gets the lead's gradients, so its update differs only if its optimizer does: Adam would
otherwise turn rounding into full-size steps where the true gradient is zero. It then gets the lead's weights, so that
no error is carried into the next step.
"""

import json
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun.loop import clipping, steps
from samerun.loop.signals import position
from samerun.replay.exchange import StepReport
from samerun.replay.inside import stage, store, weights

_SKETCH = 64

_unclipped: list[float] = []
_own_settings: list[dict[str, Any]] = []
# Tensors that the lead's optimizer steps and this rank's does not, with that step. Another rank may own them and send
# them over after the step, so they are compared at the next forward pass.
_awaited: dict[str, int] = {}
_arrived: set[str] = set()


def _note_clip(norm: Any, limit: float, by_norm: bool) -> None:
    if by_norm and limit and not _unclipped:
        _unclipped.append(float(store.whole(norm)) / limit)


def _gradients_ready(optimizer: Optimizer) -> None:
    told, step = stage.told, position().steps
    rate = max(steps.rates_of(optimizer))
    report = StepReport(type(optimizer).__name__, rate, _unclipped.pop() if _unclipped else None)
    stage.report.steps.append(report)
    own, named = set(map(id, steps.parameters_of(optimizer))), weights.parameters()
    unknown = own - set(map(id, named.values()))
    if any(id(tensor) in unknown and tensor.grad is not None for tensor in steps.parameters_of(optimizer)):
        stage.give_up(
            "the optimizer steps tensors that the reference's weights could not be put into; turn DeepSpeed's ZeRO off "
            "for the check, or call a model with lazy layers once before it trains"
        )
    # A fused optimizer is handed gradients that GradScaler has not unscaled.
    scale = float(getattr(optimizer, "grad_scale", None) or 1)
    for name, tensor in named.items():
        if not told.lead:
            _compare_gradient(report, name, tensor, id(tensor) in own, scale)
        elif id(tensor) in own and tensor.grad is not None:
            store.save(tensor.grad / scale if scale != 1 else tensor.grad, "gradients", name, step)
    _follow_schedule(optimizer)


def _compare_gradient(report: StepReport, name: str, tensor: Tensor, is_held: bool, scale: float) -> None:
    theirs = store.load("gradients", name, position().steps)
    if theirs is None and (tensor.grad is None or not is_held):
        return
    if not is_held and len(stage.told.deals) > 1 and (name in _arrived or position().steps + 1 < stage.told.steps):
        _awaited[name] = position().steps
        return
    own = None if tensor.grad is None else store.whole(tensor.grad)
    if own is not None and scale != 1:
        own = own / scale
    # No gradient is a gradient of zero, until the optimizer treats the two differently.
    own, given = (torch.zeros(tensor.shape, device="cpu") if values is None else values for values in (own, theirs))
    report.gradients.append(store.difference(name, own, given))
    if stage.told.traced_step == position().steps:
        stage.report.sketch += own.reshape(-1)[:: own.numel() // _SKETCH | 1].real.tolist()
    if theirs is not None and tensor.grad is not None and not tensor.grad.is_sparse:
        store.assign(tensor.grad, theirs.mul_(scale))


def _follow_schedule(optimizer: Optimizer) -> None:
    """Sides that step their schedulers at other intervals differ a little at each step; the rules judge that."""
    path, groups = store.path_of("schedule", position().steps), optimizer.param_groups
    if stage.told.lead:
        store.publish(path, json.dumps([_scheduled(group) for group in groups]).encode())
        return
    theirs = json.loads(path.read_text())
    for group, given in zip(groups, theirs, strict=True) if len(theirs) == len(groups) else ():
        _own_settings.append({key: group[key] for key in given if key in group})
        group.update({key: _like(group[key], given[key]) for key in _own_settings[-1]})


def _scheduled(group: dict[str, Any]) -> dict[str, Any]:
    # OneCycleLR and CyclicLR move the momentum too, and leave `max_momentum` behind as a sign of it.
    keys = ("lr", "momentum", "betas") if "max_momentum" in group else ("lr",)
    found = {key: group[key] for key in keys if group.get(key) is not None}
    return {key: list(map(float, value)) if key == "betas" else float(value) for key, value in found.items()}


def _like(own: Any, given: Any) -> Any:
    return (
        torch.full_like(own, given) if isinstance(own, Tensor) else tuple(given) if isinstance(given, list) else given
    )


def _stepped(optimizer: Optimizer) -> None:
    told, step = stage.told, position().steps
    for group, settings in zip(optimizer.param_groups, _own_settings, strict=False):
        group.update(settings)
    _own_settings.clear()
    own = set(map(id, steps.parameters_of(optimizer)))
    for name, tensor in weights.parameters().items():
        if told.lead:
            if id(tensor) in own or _has_changed(name, tensor):
                store.save(tensor, "weights", name, step)
                weights.saved_after[name] = step
        elif step in _awaited.values() and step + 1 < told.steps:
            # Whatever brings the other ranks' tensors may overwrite this rank's own too.
            _awaited.setdefault(name, step)
        elif name not in _awaited:
            _compare_update(name, tensor, step)


def _compare_update(name: str, tensor: Tensor, step: int) -> None:
    before, theirs = store.load("weights", name, weights.saved_after[name]), store.load("weights", name, step)
    assert before is not None
    found = store.difference(name, store.whole(tensor), before if theirs is None else theirs, before)
    stage.report.steps[step].updates.append(found)
    if theirs is not None:
        weights.saved_after[name] = step
        store.assign(tensor, store.perturb(theirs, stage.told.perturbation, f"{name} {step}"))


def _compare_awaited(names: list[str]) -> None:
    named = weights.parameters() if names else {}
    for name in names:
        _compare_update(name, named[name], _awaited.pop(name))
        _arrived.add(name)


def _has_changed(name: str, tensor: Tensor) -> bool:
    """A tensor that no optimizer holds may be moved by hand. Ranks must agree on it, so sharded ones always count."""
    before = store.load("weights", name, weights.saved_after[name]) if len(stage.told.deals) == 1 else None
    return before is None or not torch.equal(before, store.whole(tensor))


def _step_counted() -> None:
    if position().steps >= stage.told.steps:
        _compare_awaited([name for name in _awaited if name not in _arrived])
        stage.finish()
    stage.show_progress()


def install() -> None:
    steps.gradients_ready.connect(_gradients_ready)
    steps.forward_begins.connect(lambda forward: _compare_awaited(list(_awaited)))
    steps.stepped.connect(_stepped)
    steps.step_counted.connect(_step_counted)
    clipping.clipped.connect(_note_clip)
