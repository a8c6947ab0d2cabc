"""Records the statements that a finding should point at, where no step, batch or draw leads to them."""

import collections
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from samerun._agent import frameworks
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import models, steps
from samerun._agent.loop.batches import feed
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import position
from samerun._agent.recorder.recording import guarded, is_checking, recorder
from samerun._agent.user_code import Stack, user_stack
from samerun._core.record import schema

_MOST_EVENTS = 64


class _Noted:
    def __init__(self) -> None:
        self.toggled: ByIdentity[Stack] | None = None
        self.toggles = 0
        self.logged: set[tuple[Stack, Stack]] = set()
        self.logs: collections.Counter[int] = collections.Counter()


def _set_attribute(call: Call, tensor: Tensor, name: str, value: Any) -> None:
    if name == "requires_grad" and value != tensor.requires_grad:
        _note_toggle(tensor)
    call(tensor, name, value)


def _require_gradient(call: Call, tensor: Tensor, /, requires_grad: bool = True) -> Any:
    if requires_grad != tensor.requires_grad:
        _note_toggle(tensor)
    return call(tensor, requires_grad)


@guarded
def _note_toggle(tensor: Tensor) -> None:
    noted = recorder().state(_Noted)
    if noted.toggles < _MOST_EVENTS:
        noted.toggled = ByIdentity() if noted.toggled is None else noted.toggled
        noted.toggled[tensor] = user_stack()


@guarded
def _write_toggles(optimizer: Optimizer) -> None:
    record = recorder()
    noted = record.state(_Noted)
    toggled, noted.toggled = noted.toggled, None
    if toggled is None:
        return
    by_line: dict[Stack, list[str]] = {}
    for model in models.known_models():
        for held in model.tensors():
            if stack := toggled.get(held.tensor):
                by_line.setdefault(stack, []).append(f"{model.key}/{held.name}")
    for stack, names in by_line.items():
        noted.toggles += 1
        record.add(schema.Toggled(position().steps, record.site(stack), names))


def _log(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    _note_log(bool(kwargs.get("sync_dist")) or any(models.is_metric(type(value)) for value in args))
    return call(*args, **kwargs)


@guarded
def _note_log(is_combined: bool) -> None:
    record = recorder()
    noted = record.state(_Noted)
    source = next((source for source in reversed(feed().passes) if source.evaluates and source.queue), None)
    if source is not None and source.number < _MOST_EVENTS and noted.logs[source.number] < _MOST_EVENTS:
        noted.logs[source.number] += 1
        if (stack := user_stack(), source.built_at) not in noted.logged:
            noted.logged.add((stack, source.built_at))
            record.add(schema.Logged(record.site(stack), is_combined, record.site(source.built_at)))


def _configure(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    _note_settings()
    return call(*args, **kwargs)


@guarded
def _note_settings() -> None:
    if not position().steps:
        recorder().add(schema.Configured(recorder().site(user_stack())))


def install() -> None:
    for target in frameworks.every(lambda one: one.configuring):
        intercept(target, Layer.RECORDER, _configure)
    for target in frameworks.every(lambda one: one.logging_a_metric):
        intercept(target, Layer.RECORDER, _log)
    # These would slow a real run, and a compiler would have to trace them.
    if is_checking():
        intercept("torch.nn.parameter:Parameter.__setattr__", Layer.RECORDER, _set_attribute)
        intercept("torch.nn.parameter:Parameter.requires_grad_", Layer.RECORDER, _require_gradient)
        steps.gradients_ready.connect(_write_toggles)
