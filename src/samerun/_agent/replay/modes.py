"""Compares which layers are in training mode at each call of a model, and then puts them in the lead's."""

import functools
import inspect
from types import CodeType
from typing import Any

from torch import nn

from samerun._agent import frameworks
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import steps
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import thread
from samerun._agent.replay import facts, modules, stage
from samerun._agent.user_code import user_stack
from samerun._core.replay import Frame

_MODELESS = frameworks.every(lambda one: one.modeless_bases)

_sensitive: ByIdentity[list[tuple[str, nn.Module]]] = ByIdentity()
_set_at: ByIdentity[Frame | None] = ByIdentity()
_setting: list[Frame | None] = []


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@functools.cache
def _reads_its_mode(kind: type) -> bool:
    if issubclass(kind, nn.TransformerEncoder | nn.TransformerEncoderLayer):
        # Only to choose a faster kernel.
        return False
    own = (base for base in kind.__mro__ if base is not nn.Module and base.__name__ not in _MODELESS)
    members = (member for base in own for name, member in vars(base).items() if name not in ("train", "eval"))
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any("training" in _names_in(function.__code__) for function in functions if hasattr(function, "__code__"))


def _is_sensitive(module: nn.Module) -> bool:
    rates = (vars(module).get(name) for name in ("p", "dropout"))
    is_idle = type(module).__module__.startswith("torch.nn.") and any(rate == 0 for rate in rates)
    return _reads_its_mode(type(module)) and not is_idle  # type: ignore[arg-type]


def _forward(forward: steps.Forward) -> None:
    if (layers := _sensitive.get(forward.module)) is None:
        inside = set(map(id, forward.module.modules()))
        layers = [(name, part) for name, part in forward.model.modules() if id(part) in inside and _is_sensitive(part)]
        _sensitive[forward.module] = layers
    if not layers:
        return
    key = f"modes {modules.name_of(forward.module)}{'' if forward.with_gradients else ' without gradients'}"
    own = sorted(name for name, layer in layers if not layer.training)
    theirs = facts.note(key, own, lambda: stage.here(forward.stack))
    if theirs != own:
        differing = [layer for name, layer in layers if (name in own) != (name in theirs)]
        if differing and (frame := _set_at.get(differing[0])):
            stage.report.places.setdefault(f"set {key}", frame)
        for name, layer in layers:
            layer.training = name not in theirs


def _train(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Its parts are set by the same line."""
    _setting.append(_setting[-1] if _setting else next(iter(user_stack()), None))
    try:
        if not thread.module_depth:
            _set_at[module] = _setting[-1]
        return call(module, *args, **kwargs)
    finally:
        _setting.pop()


def install() -> None:
    steps.forward_begins.connect(_forward)
    intercept("torch.nn:Module.train", Layer.REPLAY, _train)
