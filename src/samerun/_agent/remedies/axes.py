"""Where the samples are in an operator's result, given where they are in one of its inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "_reshape_alias", "squeeze", "unsqueeze", "flatten"})
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_BROADCASTS = frozenset({"expand", "copy", "masked_fill", "repeat"})
# These pair the rows of operands whose leading axes match.
_PAIRINGS = frozenset({"cat", "stack", "gather", "scatter", "scatter_add", "bmm", "baddbmm"})


class Place(NamedTuple):
    """`axis` runs through the `samples` in turn, `rounds` times. It is None once they cannot be told apart."""

    samples: int
    axis: int | None = None
    rounds: int = 1


class Operation(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        return str(self.operator.__name__).partition(".")[0].removesuffix("_")

    @property
    def broadcasts(self) -> bool:
        return self.name in _BROADCASTS or torch.Tag.pointwise in getattr(self.operator, "tags", ())

    def named(self) -> list[tuple[Any, Any]]:
        """Each of the schema's arguments, with its value."""
        formal = self.operator._schema.arguments if hasattr(self.operator, "_schema") else ()
        return [
            (one, self.args[n] if n < len(self.args) else self.kwargs.get(one.name, one.default_value))
            for n, one in enumerate(formal)
        ]


def in_batch(tensor: Tensor, samples: int) -> Place:
    """Of a tensor that a loader gave, or that a model was given."""
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return Place(samples, shape.index(samples) if samples in shape[:2] else None)


def in_result(operation: Operation, source: Tensor, place: Place, result: Tensor) -> Place:
    if place.axis is None or source.is_nested or result.is_nested:
        return Place(place.samples)
    if operation.name in _RESHAPES:
        return _reshaped(math.prod(source.shape[: place.axis]) * place.rounds, place.samples, result.shape)
    axis = _moved(operation, source, place.axis, result)
    if axis is None or not 0 <= axis < result.dim():
        return Place(place.samples)
    copies, rest = divmod(result.shape[axis], source.shape[place.axis] or 1)
    if rest or not (copies == 1 or (copies and operation.name in ("cat", "repeat"))):
        return Place(place.samples)
    return Place(place.samples, axis, place.rounds * copies)


def _reshaped(before: int, samples: int, shape: Sequence[int]) -> Place:
    """`before` is how many times the samples come round in the flat tensor."""
    places = [
        Place(samples, axis, before // leading)
        for axis in range(len(shape))
        if (leading := math.prod(shape[:axis])) and before and not before % leading
        if not leading * shape[axis] % (before * samples)
    ]
    return min(places, key=lambda place: place.rounds, default=Place(samples))


def _moved(operation: Operation, source: Tensor, axis: int, result: Tensor) -> int | None:
    name, args, rank = operation.name, operation.args, source.dim()
    if operation.broadcasts:
        return axis + result.dim() - rank
    if name == "permute":
        return [int(one) % rank for one in args[1]].index(axis)
    if name in ("transpose", "t"):
        one, other = (int(given) % rank for given in args[1:] or (0, 1))
        return {one: other, other: one}.get(axis, axis)
    if name in _PRODUCTS:
        summed_over = rank - 2 if source is args[-1] else rank - 1 if source is args[-2] else None
        return None if axis == summed_over else axis + result.dim() - rank
    given = next((value for formal, value in operation.named() if formal.name == "dim"), None)
    along = [one % max(rank, result.dim()) for one in ([given] if isinstance(given, int) else given or ())]
    if result.dim() < rank and along:
        return None if axis in along else axis - sum(one < axis for one in along)
    return axis + (name == "stack" and along[0] <= axis)


def are_paired(operation: Operation, one: tuple[Tensor, Place], other: tuple[Tensor, Place]) -> bool:
    """Whether the operation brings each row of one operand together with the same row of the other."""
    (first, at), (second, other_at) = one, other
    if at.axis is None or other_at.axis is None or first.shape[at.axis] != second.shape[other_at.axis]:
        return False
    if operation.broadcasts or operation.name.endswith("_loss"):
        return first.dim() - at.axis == second.dim() - other_at.axis
    if operation.name in ("index", "index_put"):
        return at.axis == other_at.axis == 0 and torch.bool in (first.dtype, second.dtype)
    return operation.name in _PAIRINGS and at.axis == other_at.axis and ("bmm" not in operation.name or not at.axis)
