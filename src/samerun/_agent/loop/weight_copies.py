"""Recognises a copy or an average of a model's weights: by its shapes, and then by its values."""

import math
from collections import Counter
from collections.abc import Collection

import torch
from torch import Tensor

from samerun._agent.frameworks import xla
from samerun._agent.loop.heap import storage_of
from samerun._tensors.access import is_distributed, is_readable, local, strided

# Fewer may be a batch that happens to have the shapes of a layer.
_FEWEST_OF_A_PART = 4
_SAMPLED_VALUES = 256
_SAMPLED_TENSORS = 32
_LEAST_COSINE = 0.5
# In standard deviations of the cosine between unrelated vectors, which is wide where they are short.
_BEYOND_CHANCE = 4
_ALWAYS_ENOUGH = 0.9


class Shapes:
    def __init__(self, groups: list[list[Tensor]], everything: list[Tensor], optimizer_state: list[Tensor]) -> None:
        """`groups`: the sets of weights that a script may copy. `everything`: those, with buffers and tied names."""
        self._groups = [_shapes(group) for group in groups]
        self._everything = _shapes(everything)
        self._lengths = {(sum(tensor.numel() for tensor in group),) for group in groups if len(group) > 1}
        self._storages = {storage_of(tensor) for tensor in (*everything, *optimizer_state)}
        self._storages |= {storage_of(t.grad) for t in everything if t.is_leaf and t.grad is not None}

    def fit(self, tensors: list[Tensor]) -> bool:
        own = _shapes(tensors)
        if len(own) > 1 and own.total() >= _FEWEST_OF_A_PART and own <= self._everything:
            return True
        # An object may hold a decay or a count beside the copy.
        extra = own - self._everything
        return all(math.prod(shape) == 1 for shape in extra) and any(group <= own for group in self._groups if group)

    def fit_flat(self, tensor: Tensor) -> bool:
        return is_readable(tensor) and tensor.is_floating_point() and tuple(tensor.shape) in self._lengths

    def aliased_by(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._storages


def groups_of(weights_by_model: list[list[Tensor]], held: Collection[int]) -> list[list[Tensor]]:
    """Each model's weights and those of them that are trained, and the same for all models together."""
    groups: dict[tuple[int, ...], list[Tensor]] = {}
    together = [tensor for weights in weights_by_model for tensor in weights]
    for weights in (*weights_by_model, together):
        for group in (weights, [t for t in weights if t.requires_grad], [t for t in weights if id(t) in held]):
            groups[tuple(map(id, group))] = group
    return [group for group in groups.values() if group]


def points_along(copy: list[Tensor], groups: list[list[Tensor]]) -> bool:
    if len(copy) == 1 and copy[0].dim() == 1 and not is_distributed(copy[0]):
        for group in groups:
            if sum(sizes := [tensor.numel() for tensor in group]) == len(copy[0]):
                parts = zip(copy[0].detach().split(sizes), group, strict=True)
                if _aligned([part.reshape(weight.shape) for part, weight in parts], group):
                    return True
        return False
    return _aligned(copy, list({id(tensor): tensor for group in groups for tensor in group}.values()))


def _aligned(copy: list[Tensor], weights: list[Tensor]) -> bool:
    """A copy's order is unknown, so each of its largest tensors is set against the nearest weight of its shape."""
    shapes = {tensor.shape for tensor in weights}
    chosen = sorted((t for t in copy if t.shape in shapes), key=lambda t: -t.numel())[:_SAMPLED_TENSORS]
    shapes = {tensor.shape for tensor in chosen}
    weights = [tensor for tensor in weights if tensor.shape in shapes]
    samples = [strided(local(tensor), _SAMPLED_VALUES) for tensor in (*chosen, *weights)]
    xla.compute(samples)
    units = [torch.nn.functional.normalize(sample.cpu().double(), dim=0, eps=1e-300) for sample in samples]
    total, count = 0.0, 0
    for tensor, own in zip(chosen, units, strict=False):
        pairs = zip(weights, units[len(chosen) :], strict=True)
        alike = [unit for weight, unit in pairs if weight.shape == tensor.shape and len(unit) == len(own)]
        if alike:
            total, count = total + len(own) * float((torch.stack(alike) @ own).max()), count + len(own)
    return count > 0 and total / count > min(max(_LEAST_COSINE, _BEYOND_CHANCE / math.sqrt(count)), _ALWAYS_ENOUGH)


def _shapes(tensors: list[Tensor]) -> Counter[tuple[int, ...]]:
    return Counter(tuple(tensor.shape) for tensor in tensors if is_readable(tensor) and tensor.is_floating_point())
