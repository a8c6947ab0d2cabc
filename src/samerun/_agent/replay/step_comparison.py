"""Compares each step's gradients and update with the lead's, and keeps the run on the lead's path.

After the comparison a run gets the lead's gradients, so its update differs only if its optimizer does: Adam would
otherwise turn rounding into full-size steps where the true gradient is zero. Where the lead has only left a fold of
a gradient, it and all other runs go on with what that unfolds to.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches, models, steps
from samerun._agent.loop.batches import Batch, feed
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import (
    current_samples,
    facts,
    saved_tensors,
    settings,
    stage,
    weight_comparison,
)
from samerun._agent.replay.saved_tensors import Saved
from samerun._core.replay import StepReport
from samerun._tensors.access import address, is_distributed, tensors_in, whole

_SKETCH = 64
_TURNS_WITH_A_LOSS = 16
_MOST_TURNS_BEYOND = 8

_ids: list[int | None] = []
# The tensors that had a gradient when the traced step's first backward pass began.
_left_over: set[int] = set()
_losses: list[Tensor] = []
_withheld: list[tuple[Tensor, Tensor | None]] = []
_is_withheld = False
_current: StepReport | None = None
# The turns that this run has taken since the lead ended.
_beyond = 0
_loss_scale = 1.0


def _trained(batch: Batch) -> None:
    if not stage.is_compared():
        return
    if batch.source is None:
        ids = current_samples.loose_ids(feed().loose_batches - 1) if current_samples.has_no_loader() else None
    else:
        ids = batch.notes.get("ids") if "loader" in batch.notes else []
    if ids is not None:
        _ids.extend(ids or [None])


def _backward(call: Call, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not (steps.in_backward() or thread.module_depth):
        if stage.is_traced() and not position().micro_batch:
            left = (tensor for tensor in weight_comparison.held_tensors() if type(tensor.grad) is Tensor)
            _left_over.update(id(tensor) for tensor in left if whole(tensor.grad).any())
        if stage.turn() < _TURNS_WITH_A_LOSS or stage.is_traced():
            _losses.extend(loss.detach() for _, loss in tensors_in(tensors) if loss.numel() == 1)
        if stage.told.loss_factor != 1 and isinstance(tensors, Tensor):
            tensors = tensors * stage.told.loss_factor
    return call(tensors, *args, **kwargs)


def _scale(call: Call, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _loss_scale
    _loss_scale = scaler.get_scale() or 1.0
    return call(scaler, *args, **kwargs)


@stage.unwatched
def _gradients_ready(optimizer: Optimizer) -> None:
    global _current, _beyond
    told, turn = stage.told, stage.turn()
    theirs = None if told.lead or not stage.is_compared() else saved_tensors.saved(f"gradients {turn}")
    if not stage.is_compared() or (theirs is None and not told.lead):
        _beyond += stage.is_compared()
        _withhold(optimizer)
        return
    weight_comparison.begin_turn()
    named, own = weight_comparison.parameters(), set(map(id, steps.trained_by(optimizer)))
    names = {id(tensor): name for name, tensor in named.items()}
    # Later on, such a tensor is one that the model has let go of, with its last gradient.
    if not turn and any(id(t) not in names and t.grad is not None for t in steps.trained_by(optimizer)):
        stage.give_up("the optimizer steps tensors that are no model's, so the reference's weights cannot be put in")
    report = _current = StepReport(turn, type(optimizer).__name__, _ids.copy())
    stage.report.steps.append(report)
    if _losses and not any(map(is_distributed, _losses)):
        report.loss = sum(float(whole(loss).real) for loss in _losses) / _loss_scale
    # A fused optimizer is handed gradients that GradScaler has not unscaled.
    scale = float(getattr(optimizer, "grad_scale", None) or 1)
    if theirs is None:
        _save_gradients(report, {name: t for name, t in named.items() if id(t) in own and t.grad is not None}, scale)
    else:
        _compare_gradients(report, named, own, theirs, scale)
    _note_tensors(optimizer, names, own)
    facts.note(
        "gradients",
        "added to earlier ones" if _left_over & own else "new" if position().micro_batch else "not computed",
    )
    settings.before_update(optimizer, report, names)
    report.facts = facts.close()
    if turn in told.still:
        _withhold(optimizer)


def _withhold(optimizer: Optimizer) -> None:
    """An optimizer leaves a tensor that has no gradient alone, and its state too."""
    global _is_withheld
    _is_withheld = True
    for tensor in steps.parameters_of(optimizer):
        _withheld.append((tensor, tensor.grad))
        tensor.grad = None


def _hook_step(call: Call, step: Call, /) -> Any:
    """Not every optimizer expects such a tensor. One with a closure has begun before that is known."""

    @functools.wraps(step)
    def unless_withheld(*args: Any, **kwargs: Any) -> Any:
        return None if _is_withheld else step(*args, **kwargs)

    return call(unless_withheld)


def _save_gradients(report: StepReport, trained: dict[str, Tensor], scale: float) -> None:
    saved, norms = {}, []
    for name, values in saved_tensors.read({name: tensor.grad for name, tensor in trained.items()}):  # type: ignore[misc]
        values = values / scale if scale != 1 else values
        saved[name] = saved_tensors.save("gradients", f"gradients {report.turn}", name, values)
        norms.append(saved_tensors.norm(values))
        if not saved[name].is_copied:
            _give(trained[name], saved[name].unfolded(saved[name].fold_like(values, "gradients")), scale)
    saved_tensors.publish(f"gradients {report.turn}", saved)
    report.norm = math.hypot(*norms)


def _compare_gradients(
    report: StepReport, named: dict[str, Tensor], own: set[int], theirs: dict[str, Saved], scale: float
) -> None:
    # Another rank may own a tensor, and send it after the step.
    is_shared = len(stage.told.deals) > 1 and any(name in theirs and id(t) not in own for name, t in named.items())
    weight_comparison.awaited = report.updates if is_shared else None
    wanted = {
        name: tensor
        for name, tensor in named.items()
        if (id(tensor) in own and tensor.grad is not None) or (name in theirs and (id(tensor) in own or not is_shared))
    }
    found = dict(saved_tensors.read({name: tensor.grad for name, tensor in wanted.items() if tensor.grad is not None}))
    norms = []
    for name, tensor in wanted.items():
        # No gradient is a gradient of zero, until the optimizer treats the two differently.
        values = found.pop(name) if name in found else torch.zeros(tensor.shape, device="cpu")
        values = values / scale if scale != 1 else values
        norms.append(saved_tensors.norm(values))
        if stage.is_traced():
            stage.report.sketch += values.reshape(-1)[:: values.numel() // _SKETCH | 1].real.tolist()
        if name in theirs and not theirs[name].is_copied:
            sums = theirs[name].load_fold()
            report.gradients.append(saved_tensors.difference(name, theirs[name].fold_like(values, "gradients"), sums))
            given = theirs[name].unfolded(sums)
        else:
            given = theirs[name].load() if name in theirs else torch.zeros(tensor.shape, device="cpu")
            report.gradients.append(saved_tensors.difference(name, values, given))
        if name in theirs:
            _give(tensor, given, scale)
    report.norm = math.hypot(*norms)


def _give(tensor: Tensor, gradient: Tensor, scale: float) -> None:
    if tensor.grad is not None and not tensor.grad.is_sparse:
        saved_tensors.assign(tensor.grad, gradient.mul_(scale) if scale != 1 else gradient)


def _note_tensors(optimizer: Optimizer, names: dict[int, str], own: set[int]) -> None:
    """Which are frozen, tied or in no optimizer, and whether this one holds any that no model uses."""
    held, frozen, unheld, ties = set(map(id, weight_comparison.held_tensors())), [], [], []
    places: dict[int, str] = {}
    for model in models.known_models():
        for part, tensor, module, is_parameter in model.tensors():
            name = f"{model.key}/{part}"
            if not is_parameter:
                continue
            if (first := places.setdefault(address(tensor), name)) != name:
                ties.append([name, first])
            elif not tensor.requires_grad and (id(tensor) in own or id(tensor) not in held):
                frozen.append(name)
            elif tensor.grad is not None and id(tensor) not in held:
                unheld.append(name)
            if isinstance(module, nn.modules.batchnorm._NormBase) and module.training:
                facts.note(f"momentum {name.rpartition('.')[0]}", module.momentum, lambda: _built_at(module))  # noqa: B023
    stale = sum(id(tensor) not in names and tensor.requires_grad for tensor in steps.trained_by(optimizer))
    for key, value in (("frozen", frozen), ("unheld", unheld), ("ties", ties)):
        facts.note(key, sorted(value))
    facts.note("stale", stale if unheld else 0)


def _built_at(module: nn.Module) -> Any:
    return stage.here(models.built_at(module))


def _stepped(optimizer: Optimizer) -> None:
    global _current, _is_withheld
    _is_withheld = False
    for tensor, gradient in _withheld:
        tensor.grad = gradient
    if _current is not None:
        weight_comparison.after_update(set(map(id, steps.trained_by(optimizer))), _current.updates)
    _current = None
    for listed in (_withheld, _ids, _losses, _left_over):
        listed.clear()


def _step_counted() -> None:
    if stage.turn() >= stage.told.ranges[-1][1] or _beyond > _MOST_TURNS_BEYOND:
        stage.stop()
    stage.show_progress()


def install() -> None:
    batches.trained.connect(_trained)
    intercept("torch.autograd:backward", Layer.REPLAY, _backward)
    intercept("torch.optim:Optimizer.profile_hook_step", Layer.REPLAY, _hook_step)
    intercept("torch.amp.grad_scaler:GradScaler.scale", Layer.REPLAY, _scale)
    steps.gradients_ready.connect(_gradients_ready)
    stage.finishing.connect(facts.publish)
    steps.stepped.connect(_stepped)
    steps.step_counted.connect(_step_counted)
