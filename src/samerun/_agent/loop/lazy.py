"""Questions to XLA, whose tensors are a graph that runs only at a barrier or when one is read."""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Up to this many weights, whole copies for the host cost less than compiling their summaries into the script's graph.
_MOST_COPIED = 1 << 18
_NODE_TYPE = re.compile(r"= (\w+)\[")

Summary = Callable[[list[Tensor]], Tensor]


def _xla() -> Any:
    return sys.modules["torch_xla"]._XLAC


def is_lazy(tensor: Tensor) -> bool:
    return tensor.device.type == "xla"


def pending(tensors: list[Tensor]) -> bool:
    """Whether reading these would run a graph."""
    return any(_xla()._check_tensor_need_materialization(list(filter(is_lazy, tensors))))


def compute(tensors: list[Tensor]) -> None:
    """In one graph and with no barrier, where reading them one by one would compile a graph for each."""
    if on_device := list(filter(is_lazy, tensors)):
        _xla()._xla_sync_multi(on_device, devices=[], wait=True, sync_xla_data=False)


def stored_type(tensor: Tensor) -> torch.dtype:
    """Under XLA_USE_BF16, a tensor reports float32 and holds bfloat16."""
    if not is_lazy(tensor) or tensor.dtype is not torch.float32:
        return tensor.dtype
    is_narrow = _NODE_TYPE.findall(_xla()._get_xla_tensors_text([tensor]))[-1:] == ["bf16"]
    return torch.bfloat16 if is_narrow else torch.float32


class Summaries:
    """Summaries of a model's tensors as they are now. Read `tensors` at any later time, and give them to `finish`."""

    def __init__(self, weights: list[Tensor]) -> None:
        distinct = {id(weight): weight.numel() for weight in weights}
        self._on_host = any(map(is_lazy, weights)) and sum(distinct.values()) <= _MOST_COPIED
        self._later: list[tuple[Summary, slice]] = []
        self.tensors: list[Tensor] = []

    def add(self, summary: Summary, tensors: list[Tensor]) -> None:
        if self._on_host:
            self._later.append((summary, slice(len(self.tensors), len(self.tensors) + len(tensors))))
            self.tensors += [tensor.detach().clone() for tensor in tensors]
        else:
            self.tensors.append(summary(tensors))

    def finish(self, read: list[Tensor]) -> list[Tensor]:
        return [summary(read[part]) for summary, part in self._later] if self._on_host else read
