"""Describes an optimizer: what it holds, what it should hold, and its scheduler."""

import sys
import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from samerun._agent import frameworks
from samerun._agent.frameworks import xla
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models, steps
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import thread
from samerun._agent.recorder import initial_weights
from samerun._agent.recorder.recording import guarded, recorder
from samerun._agent.user_code import Stack, user_stack
from samerun._core.record import schema
from samerun._tensors import schedulers

_optimizers: ByIdentity[weakref.ref[Optimizer]] = ByIdentity()
_schedulers: ByIdentity[tuple[weakref.ref[Any], Stack]] = ByIdentity()


def _frameworks() -> list[str]:
    frame: Any = sys._getframe()
    calling = set()
    while frame is not None:
        calling.add(frame.f_globals.get("__name__") or "")
        frame = frame.f_back
    return [framework.name for framework in frameworks.ALL if framework.drives(calling)]


def describe(optimizer: Optimizer, number: int, inner_backward: Stack) -> schema.Optimizer:
    own = steps.trained_by(optimizer)
    for model in models.models_holding(own):
        initial_weights.describe(model, training=True)
    named = named_parameters()
    names = {id(tensor): name for name, tensor in reversed(named.items())}
    held = ids_of_held()
    record = recorder()
    return schema.Optimizer(
        id=number,
        name=type(optimizer).__name__,
        site=record.site(steps.optimizer_built_at(optimizer)),
        step_site=record.site(user_stack()),
        frameworks=_frameworks(),
        holds=[names[id(tensor)] for tensor in own if id(tensor) in names],
        built_in=type(optimizer).__module__.partition(".")[0] in ("torch", xla.PACKAGE),
        stale=sum(id(tensor) not in names and tensor.grad is None and tensor.requires_grad for tensor in own),
        orphans=[name for name, tensor in named.items() if tensor.grad is not None and id(tensor) not in held],
        settings=_settings(optimizer),
        inner_backward_site=record.site(inner_backward if thread.module_depth else ()),
    )


def ids_of_held() -> set[int]:
    """Of the tensors that any optimizer holds."""
    living = (optimizer for reference in _optimizers.values() if (optimizer := reference()) is not None)
    return {id(tensor) for optimizer in living for tensor in steps.trained_by(optimizer)}


def named_parameters() -> dict[str, Tensor]:
    return {
        f"{model.key}/{held.name}": held.tensor
        for model in models.known_models()
        for held in model.tensors()
        if held.is_parameter
    }


def _settings(optimizer: Optimizer) -> dict[str, float]:
    values = {**vars(optimizer), **optimizer.param_groups[0]}
    return {name: value for name, value in values.items() if type(value) in (int, float) and abs(value) < 1e300}


def scheduler_of(optimizer: Optimizer) -> Any:
    """The newest one, which is the outermost where schedulers are chained, or None."""
    known = _schedulers.get(optimizer)
    return known and known[0]()


def ticks_of(optimizer: Optimizer) -> int | None:
    ticks = schedulers.ticks(scheduler_of(optimizer))
    return None if ticks is None else int(ticks)


def describe_scheduler(optimizer: Optimizer, number: int) -> schema.Scheduler | None:
    if (scheduler := scheduler_of(optimizer)) is None:
        return None
    return schema.Scheduler(number, type(scheduler).__name__, recorder().site(_schedulers[optimizer][1]))


@guarded
def _note_scheduler(scheduler: Any) -> None:
    optimizer = schedulers.innermost(scheduler.optimizer) or scheduler.optimizer
    _schedulers[optimizer] = weakref.ref(scheduler), user_stack(skip_constructors_of=scheduler)


def _build_scheduler(call: Call, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
    call(scheduler, *args, **kwargs)
    _note_scheduler(scheduler)


def _note_optimizer(optimizer: Optimizer) -> None:
    _optimizers[optimizer] = weakref.ref(optimizer)


def install() -> None:
    steps.optimizer_built.connect(_note_optimizer)
    for name in ("LRScheduler", "SequentialLR", "ReduceLROnPlateau"):
        intercept(f"torch.optim.lr_scheduler:{name}.__init__", Layer.RECORDER, _build_scheduler)
