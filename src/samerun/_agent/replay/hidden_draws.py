"""Brings into Python the draws that native code would make, where they could not be keyed."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.replay import stage

_RANDOM_OPERATOR = re.compile(r"aten::(\w*dropout|rand|bernoulli|normal|uniform|rrelu)")
_UNSCRIPTED = "TorchScript (run as Python where it draws)"

_drawing: ByIdentity[bool] = ByIdentity()


def _rrelu(
    call: Call,
    /,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Any:
    if not training:
        return call(input, lower, upper, training, inplace)
    slopes = torch.empty_like(input).uniform_(lower, upper).masked_fill_(input > 0, 1)
    return input.mul_(slopes) if inplace else input * slopes


def _draws(scripted: Any) -> bool:
    if scripted not in _drawing:
        _drawing[scripted] = bool(_RANDOM_OPERATOR.search(str(getattr(scripted, "inlined_graph", ""))))
    return _drawing[scripted]


def _call_function(call: Call, scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
    source = getattr(scripted, "_torchdynamo_inline", None)
    if source is None or not _draws(scripted):
        return call(scripted, *args, **kwargs)
    stage.note(stage.report.neutralised, _UNSCRIPTED)
    return source(*args, **kwargs)


def _script_module(call: Call, /, nn_module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    scripted = call(nn_module, *args, **kwargs)
    if not isinstance(nn_module, torch.jit.ScriptModule) and not kwargs.get("is_tracing") and _draws(scripted):
        scripted.__dict__["forward"] = functools.partial(_forward, scripted, nn_module)
    return scripted


def _forward(scripted: nn.Module, source: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The script moves and sets up the scripted copy alone, and reads its state from there."""
    stage.note(stage.report.neutralised, _UNSCRIPTED)
    copies = dict(scripted.named_modules())
    pairs = [(copies[name], own) for name, own in source.named_modules() if name in copies]
    shared = [(copy, own, name, getattr(copy, name)) for copy, own in pairs for name in _shared_names(copy, own)]
    for _, own, name, value in shared:
        _table_of(own, name)[name] = value
    output = source.forward(*args, **kwargs)
    for copy, own, name, value in shared:
        if (now := _table_of(own, name)[name]) is not value or isinstance(value, list | dict):
            setattr(copy, name, now)
    return output


def _shared_names(copy: Any, own: nn.Module) -> list[str]:
    if isinstance(own, torch.jit.ScriptModule):
        return []
    return [name for table in (own._parameters, own._buffers, vars(own)) for name in table if copy._c.hasattr(name)]


def _table_of(module: nn.Module, name: str) -> dict[str, Any]:
    return next(table for table in (module._parameters, module._buffers, vars(module)) if name in table)


def install() -> None:
    intercept("torch.nn.functional:rrelu", Layer.REPLAY, _rrelu)
    intercept("torch._C:ScriptFunction.__call__", Layer.REPLAY, _call_function)
    intercept("torch.jit._recursive:create_script_module", Layer.REPLAY, _script_module)
