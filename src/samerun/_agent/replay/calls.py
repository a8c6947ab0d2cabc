"""Lists the torch functions that the traced step calls, with their plain arguments, and amends some if told to.

Where the steps differ, a constant that differs is the likely cause, and giving the reference's shows whether it is.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samerun._agent.hooks.intercept import Layer
from samerun._agent.loop import draws, models, steps
from samerun._agent.loop.batches import feed
from samerun._agent.loop.draws import Draw
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import current_samples, modules, stage, weight_comparison
from samerun._agent.user_code import user_stack
from samerun._core.replay import Call, Phase
from samerun._tensors.access import address

_MOST_CALLS = 20_000
_OWN_PACKAGES = ("samerun.", "torch.distributed", "torch.optim", "torch.nn.parallel", "torch.utils.data", "torch.amp")
_PASSING_ON = ("torch._tensor", "torch.overrides", "torch.nn.functional", "torch._jit_internal", "torch.functional")

_seen: set[str] = set()
_noise: ByIdentity[bool] = ByIdentity()
_written: dict[int, str] = {}
_forwarded = -1
_is_inside = False


def _phase() -> Phase:
    """A turn begins where the step before it ends, so it opens with what follows that step."""
    if not torch.is_grad_enabled() and not position().micro_batch and not current_samples.is_fresh(feed().current()):
        return "after" if _forwarded != position().backwards else "model" if thread.module_depth else "loss"
    if thread.module_depth:
        return "model"
    if _forwarded == position().backwards:
        return "loss"
    return "gradients" if position().micro_batch and not current_samples.is_fresh(feed().current()) else "inputs"


def _is_scripts() -> bool:
    frame: Any = sys._getframe(2)
    while frame is not None and (
        (name := frame.f_globals.get("__name__") or "").startswith(_PASSING_ON) or _is_hook(frame)
    ):
        frame = frame.f_back
    return frame is not None and not name.startswith(_OWN_PACKAGES)


def _is_hook(frame: Any) -> bool:
    """samerun's wrappers and modes stand between a call and whoever made it."""
    name = frame.f_globals.get("__name__") or ""
    return name.startswith("samerun.") and frame.f_code.co_name in ("__torch_function__", "wrapper", "handler", "_cast")


def _scalars(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = [*((str(place), value) for place, value in enumerate(args)), *kwargs.items()]
    return {key: value for key, value in given if isinstance(value, bool | int | float | str)}


class _Calls(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        global _is_inside
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_noted = stage.is_traced() and thread.fetch is None
        is_amended = any(call.name == name for call, _ in stage.told.amended)
        if _is_inside or thread.drawing or position().stepping or not (is_noted or is_amended) or not _is_scripts():
            return func(*args, **kwargs)
        _is_inside = True
        try:
            if is_amended:
                args, kwargs = _amended(name, args, kwargs)
            on_noise = any(value in _noise for value in args if isinstance(value, Tensor))
            if is_noted and name != "__get__" and len(_seen) < _MOST_CALLS:
                _note(name, args, kwargs, on_noise)
        finally:
            _is_inside = False
        result = func(*args, **kwargs)
        if on_noise and isinstance(result, Tensor) and all(v in _noise for v in args if isinstance(v, Tensor)):
            _noise[result] = True
        return result


def _amended(name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    at = stage.here()
    for call, given in stage.told.amended:
        if call.name == name and list(call.at or ()) == list(at or ()) and call.scalars == _scalars(args, kwargs):
            args = tuple(given.get(str(place), value) for place, value in enumerate(args))
            return args, {key: given.get(key, value) for key, value in kwargs.items()}
    return args, kwargs


def _note(name: str, args: Any, kwargs: dict[str, Any], on_noise: bool) -> None:
    module = next(reversed(modules.running()), None)
    call = Call(name, _phase(), _scalars(args, kwargs), next(iter(user_stack()), None), modules.innermost())
    if module is not None and type(module).__module__.startswith("torch.nn."):
        call.built_at = stage.here(models.built_at(module))
    target = args[0][0] if args and isinstance(args[0], list | tuple) and args[0] else args[0] if args else None
    if name.endswith("_") and not name.startswith("__r") and isinstance(target, Tensor):
        call.writes = _written.get(address(target), "")
    call.on_noise, call.inside = on_noise, stage.inside(call.at)
    if (key := repr(call)) not in _seen:
        _seen.add(key)
        stage.report.calls.append(call)


def _drawn(draw: Draw, proceed: Callable[[], Any]) -> Any:
    result = proceed()
    if isinstance(result, Tensor) and draw.kind != "dropout":
        _noise[result] = True
    return result


def _forward(forward: steps.Forward) -> None:
    global _forwarded
    if forward.with_gradients:
        _forwarded = position().backwards


def _stepped(optimizer: Any) -> None:
    if stage.turn() + 1 == stage.told.traced_turn:
        _written.update({address(entry.tensor): name for name, entry in weight_comparison.entries().items()})


def install() -> None:
    if stage.told.traced_turn is not None or stage.told.amended:
        steps.forward_begins.connect(_forward)
        steps.stepped.connect(_stepped)
        draws.handle(Layer.RECORDER, _drawn)
        torch._C._push_on_torch_function_stack(_Calls())
