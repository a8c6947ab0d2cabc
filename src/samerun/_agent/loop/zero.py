"""Follows DeepSpeed's ZeRO by the model's parameters. It steps an optimizer once for each flat partition."""

import dataclasses
import sys
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from samerun._agent import manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import flattened, models, steps
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import contained, position
from samerun._tensors.pieces import Piece

# Gradients can only be read just before their step.
_about_to_step: ByIdentity[weakref.ref[Any]] = ByIdentity()


def around(optimizer: Optimizer) -> Any:
    """The ZeRO optimizer that is about to step this one, or None."""
    reference = _about_to_step.get(optimizer)
    return reference and reference()


@dataclasses.dataclass(frozen=True)
class _InZero:
    _parameter: weakref.ref[Any]
    # None for one that it does not train.
    _optimizer: weakref.ref[Any] | None
    is_gradient: bool = False

    @property
    def parameter(self) -> Any:
        return self._parameter()

    @property
    def _is_partitioned(self) -> bool:
        return hasattr(self.parameter, "ds_id")

    @property
    def shard(self) -> int:
        return int(torch.distributed.get_rank(self.parameter.ds_process_group)) if self._is_partitioned else 0

    @property
    def is_trained(self) -> bool:
        return bool(self.parameter.requires_grad)

    def local(self) -> Tensor:
        values: Tensor = (self.parameter.ds_tensor if self._is_partitioned else self.parameter).detach().view(-1)
        return values[:0] if self.is_gradient else values

    def read(self) -> Tensor:
        parameter, own = self.parameter, self.local()
        if self.is_gradient:
            gradient: Tensor = sys.modules["deepspeed.utils"].safe_get_full_grad(parameter)
            return gradient.detach().reshape(-1)
        if not self._is_partitioned:
            return own
        group: Any = parameter.ds_process_group or torch.distributed.group.WORLD
        values = torch.zeros(group.size(), len(own), dtype=own.dtype, device=parameter.device)
        values[self.shard] = own
        group.allreduce([values]).wait()
        return values.view(-1)[: parameter.ds_numel]

    def write(self, values: Tensor) -> None:
        parameter, utilities = self.parameter, sys.modules["deepspeed.utils"]
        shaped = own = values.to(parameter.device).view(getattr(parameter, "ds_shape", parameter.shape))
        reach, what = "full", "grad" if self.is_gradient else "fp32_param"
        if self._is_partitioned:
            size = len(parameter.ds_tensor)
            part = shaped.view(-1)[self.shard * size : (self.shard + 1) * size]
            reach, own = "local", torch.nn.functional.pad(part, (0, size - len(part)))
        if self._optimizer is not None:
            getattr(utilities, f"safe_set_{reach}_{what}")(parameter, own)
        if not self.is_gradient:
            self.local().copy_(own.view(-1))
            # It may be gathered at this moment.
            if parameter.shape == shaped.shape:
                parameter.data.copy_(shaped)

    def gradient(self) -> "_InZero | None":
        is_ready = self._optimizer is not None and self._optimizer() in _about_to_step
        return dataclasses.replace(self, is_gradient=True) if is_ready else None


def _build(call: Call, zero: Any, /, *args: Any, **kwargs: Any) -> None:
    call(zero, *args, **kwargs)
    _find_parameters(zero)


@contained
def _find_parameters(zero: Any) -> None:
    optimizer, pieces = zero.optimizer, {}
    groups: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
    is_third_stage = hasattr(zero, "sub_group_to_group_id")
    for number, members in enumerate(zero.fp16_groups if is_third_stage else zero.bit16_groups):
        for parameter in members:
            pieces[id(parameter)] = _piece(parameter, optimizer)
            groups[zero.sub_group_to_group_id[number] if is_third_stage else number].append(pieces[id(parameter)])
    flattened.note_groups(optimizer, groups)
    for module in models.living():
        for name, parameter in module._parameters.items():
            if id(parameter) not in pieces and hasattr(parameter, "ds_id"):
                pieces[id(parameter)] = _piece(parameter, None)
            if id(parameter) in pieces:
                flattened.note_piece(module, name, pieces[id(parameter)])


def _piece(parameter: Any, optimizer: Optimizer | None) -> Piece:
    store = _InZero(weakref.ref(parameter), None if optimizer is None else weakref.ref(optimizer))
    return Piece(getattr(parameter, "ds_shape", parameter.shape), store)


def _step(call: Call, zero: Any, /, *args: Any, **kwargs: Any) -> Any:
    def step(optimizer: Optimizer) -> Any:
        _about_to_step.pop(optimizer)
        return call(zero, *args, **kwargs)

    if position().stepping or not isinstance(zero.optimizer, Optimizer):
        return call(zero, *args, **kwargs)
    _about_to_step[zero.optimizer] = weakref.ref(zero)
    return steps.follow_step(step, zero.optimizer, (), {})


def install() -> None:
    for owner in manifest.ZERO:
        intercept(f"{owner}.__init__", Layer.RECORDER, _build)
        intercept(f"{owner}.step", Layer.RECORDER, _step)
