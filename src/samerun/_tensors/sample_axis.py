"""Which axis of a tensor holds the samples: guessed from its shape, or followed through an operator."""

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


def guess(shape: Sequence[int], samples: int, hint: int | None = None) -> int | None:
    if hint is not None and hint < len(shape) and samples and shape[hint] % samples == 0:
        return hint
    if samples in shape:
        return list(shape).index(samples)
    return 0 if shape and samples and shape[0] and shape[0] % samples == 0 else None


def merged_rows(shape: Sequence[int], samples: int) -> int | None:
    """A hint for `guess`: rows merged with positions are likelier than samples along the last axis."""
    return 0 if len(shape) > 1 and samples not in shape[:-1] else None


def candidates(shape: Sequence[int], samples: int) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length == samples or (not axis and length % samples == 0)]


def may_lead(shape: Sequence[int], samples: int) -> bool:
    """An activation has its batch on one of its first two axes, perhaps merged with another."""
    return any(length % samples == 0 for length in shape[:2])


def rows_of(tensors: list[Tensor]) -> list[Tensor]:
    """Those that share the first one's leading axis."""
    shaped = [tensor for tensor in tensors if tensor.dim() and not tensor.is_nested]
    return [tensor for tensor in shaped if len(tensor) == len(shaped[0])]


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
