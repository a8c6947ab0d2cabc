"""Measures an optimizer step: gradient and weight norms before it, and the size of its update."""

import array
import math
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from samerun._agent.frameworks import xla
from samerun._agent.recorder.initial_weights import finite
from samerun._agent.recorder.recording import is_checking, recorder
from samerun._core.record import schema
from samerun._tensors.access import is_lazy, is_readable, is_sharded, local, strided

_SAMPLED_TENSORS = 32
_SAMPLED_VALUES = 256
# Reading all weights costs as much as reading all gradients, and replicas that have parted stay apart. So in a real
# run of a model above this size, they are read at every eighth step and the detailed ones.
_MANY_WEIGHTS = 1 << 24
# Up to this many weights, whole copies for the host cost less than compiling their summaries into a lazy graph.
_MOST_COPIED = 1 << 18

Summary = Callable[[list[Tensor]], Tensor]


def _norms(tensors: list[Tensor]) -> Tensor:
    if not tensors:
        return torch.zeros(0)
    parts = [local(tensor) for tensor in tensors]
    if len({(part.device, part.dtype) for part in parts}) == 1 and parts[0].dtype is torch.float32:
        return torch.stack(torch._foreach_norm(parts))
    return torch.stack([torch.linalg.vector_norm(part.abs().float()).to(parts[0].device) for part in parts])


def _sample(tensors: list[Tensor]) -> Tensor:
    parts = [strided(local(tensor), _SAMPLED_VALUES).real.float() for tensor in tensors]
    return torch.cat([part.to(parts[0].device) for part in parts]) if parts else torch.zeros(0)


def _digest(norms: list[float]) -> int | None:
    return zlib.crc32(array.array("d", norms)) if norms and all(map(math.isfinite, norms)) else None


class _Summaries:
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


class Measurement:
    """Begun before the update. `tensors` are the models' parameters, and `own` the optimizer's."""

    def __init__(self, tensors: dict[str, Tensor], own: list[Tensor], count: int) -> None:
        self._detailed = count < 4 or count.bit_count() == 1
        self._trained = [tensor for tensor in own if tensor.grad is not None]
        self._tensors = {name: t for name, t in tensors.items() if is_readable(t) and not is_sharded(t)}
        self._distinct = {id(tensor): tensor for tensor in self._tensors.values()}
        is_due = is_checking() or self._detailed or count % 8 == 0
        if not is_due and sum(map(Tensor.numel, self._distinct.values())) > _MANY_WEIGHTS:
            self._distinct = {}
        self._sampled = self._trained[:: len(self._trained) // _SAMPLED_TENSORS + 1]
        self._summaries = _Summaries([*self._trained, *self._distinct.values()])
        self._summaries.add(_norms, [tensor.grad for tensor in self._trained])  # type: ignore[misc]
        self._summaries.add(_norms, list(self._distinct.values()))
        self._summaries.add(_sample, self._sampled)
        self._summaries.add(_sample, [tensor.grad for tensor in self._sampled])  # type: ignore[misc]

    def finish(self, step: schema.Step) -> None:
        record = recorder()
        names = {id(tensor): name for name, tensor in reversed(self._tensors.items())}
        whole = [not is_sharded(tensor) for tensor in self._trained]
        _describe_graph(step, self._trained)

        def write(read: list[Tensor]) -> None:
            gradient_norms, weight_norms = read[0].tolist(), read[1].tolist()
            change, driven = read[4] - read[2], read[3] != 0
            step.gradient_norm = finite(math.hypot(*gradient_norms)) if all(whole) else None
            if shards := [norm for norm, kept in zip(gradient_norms, whole, strict=True) if not kept]:
                step.shard_gradient_norm = finite(math.hypot(*shards))
            step.gradients = _digest([norm for norm, kept in zip(gradient_norms, whole, strict=True) if kept])
            step.weights = _digest(weight_norms)
            step.weighed = zlib.crc32(" ".join(self._tensors).encode()) if weight_norms else None
            step.update = finite(change.square().mean().sqrt().item()) if len(change) else 0.0
            step.changed = finite((change[driven] != 0).float().mean().item())
            record.add(step)
            if self._detailed:
                pairs = zip(self._trained, gradient_norms, strict=True)
                gradients = {names[id(tensor)]: finite(norm) for tensor, norm in pairs if id(tensor) in names}
                norms = dict(zip(self._distinct, map(finite, weight_norms), strict=True))
                weights = {name: norms[id(tensor)] for name, tensor in self._tensors.items()}
                record.add(schema.Detail(step.index, gradients, weights))

        summaries = self._summaries
        summaries.add(_sample, self._sampled)
        record.when_read(summaries.tensors, lambda read: write(summaries.finish(read)))


def _describe_graph(step: schema.Step, trained: list[Tensor]) -> None:
    """Neither question runs anything on the device."""
    if trained and is_lazy(trained[0]):
        step.barriers = xla.barriers()
        if step.count < 32:
            step.graph_size = xla.graph_size(trained[0])
