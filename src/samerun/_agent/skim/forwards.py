"""Answers a model's calls from a cache while skimming. Evaluations stay real for as long as that is cheap."""

import time
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.batches import feed
from samerun._agent.loop.identity import ByIdentity, serial
from samerun._agent.loop.models import is_transparent, model_of
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder import signatures
from samerun._agent.skim.session import Session
from samerun._tensors.access import rebuilt, tensors_in
from samerun._tensors.sample_axis import rows_of

# A module, whether gradients are on, and whether it is in training mode.
Mode = tuple[int, bool, bool]

_MOST_SHAPES = 8
_REAL_EVALUATION_SECONDS = 10.0
# So that ranks still have results of their own, which is how a reduction of them is recognised.
_REAL_CALLS_PER_EVALUATION = 2


def mode_of(module: nn.Module) -> Mode:
    return serial(module), torch.is_grad_enabled(), module.training


class _Forwards:
    def __init__(self, session: Session, routine: set[Mode]) -> None:
        """`routine` are the calls that belong to a training step, such as a teacher's."""
        self.session, self.routine = session, routine
        self.outputs: ByIdentity[dict[Hashable, Any]] = ByIdentity()
        self.evaluating: nn.Module | None = None
        self.evaluation = (0, 0)
        self.evaluation_seconds = 0.0

    def before_the_recorder(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if thread.module_depth or thread.fetch is not None:
            return call(module, *args, **kwargs)
        if module not in self.outputs:
            if is_transparent(type(module)) or model_of(module) is None:  # type: ignore[arg-type]
                return call(module, *args, **kwargs)
            self.outputs[module] = {}
        self.session.keep_bounds()
        mode = mode_of(module)
        if not all(mode[1:]) and (self.session.may_evaluate or mode not in self.routine):
            self.evaluating = module
            signatures.attend()
            return call(module, *args, **kwargs)
        if any(source.queue for source in feed().passes):
            feed().forward([tensor for _, tensor in tensors_in((args, kwargs))], training=all(mode[1:]))
        if mode[1] and (real_steps := self.session.real_steps) is not None and real_steps.has_no_loader:
            given = [tensor for _, tensor in tensors_in((args, kwargs)) if not tensor.requires_grad]
            self.session.has_loose_batch |= bool(rows_of(given))
        # Seen as a call from within another module, it is of no interest to the recorder.
        thread.module_depth += 1
        try:
            return self._answer(call, module, args, kwargs, real=False)
        finally:
            thread.module_depth -= 1

    def behind_the_recorder(self, call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is not self.evaluating:
            return call(module, *args, **kwargs)
        self.evaluating, began = None, time.monotonic()
        calls = self.evaluation[1] if self.evaluation[0] == position().steps else 0
        self.evaluation = position().steps, calls + 1
        real = calls < _REAL_CALLS_PER_EVALUATION or self.evaluation_seconds < _REAL_EVALUATION_SECONDS
        output = self._answer(call, module, args, kwargs, real)
        self.evaluation_seconds += time.monotonic() - began
        return output

    def _answer(self, call: Call, module: nn.Module, args: Any, kwargs: Any, real: bool) -> Any:
        known = self.outputs[module]
        key = torch.is_grad_enabled(), module.training, *map(_form, args), *kwargs, *map(_form, kwargs.values())
        if real or key not in known:
            output = call(module, *args, **kwargs)
            if len(known) >= _MOST_SHAPES:
                del known[next(iter(known))]
            known[key] = rebuilt(output, _kept)
            return output
        return rebuilt(known[key], Tensor.clone)


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return () if value.is_nested else value.shape
    if value is None or isinstance(value, bool | str):
        return value
    return tuple(_form(tensor) for _, tensor in tensors_in(value))


def _kept(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _round_the_wrapper(call: Call, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """DDP would wait for a backward pass that never comes."""
    if not torch.is_grad_enabled():
        return call(wrapper, *args, **kwargs)
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        args, kwargs = rebuilt((args, kwargs), lambda tensor: tensor.to(device))
    return wrapper.module(*args, **kwargs)


def take_over(session: Session, routine: set[Mode]) -> None:
    forwards = _Forwards(session, routine)
    session.replace("torch.nn:Module._call_impl", forwards.before_the_recorder)
    intercept("torch.nn:Module._call_impl", Layer.REPLAY, forwards.behind_the_recorder)
    session.replace("torch.nn.parallel.distributed:DistributedDataParallel.forward", _round_the_wrapper)
