"""Knows the tensors that came from a file, whichever library has put them into the model, and in whatever type."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import stage
from samerun._tensors.access import is_at_hand, tensors_in

_SIGNS = 64

_marks: set[tuple[int, bytes] | None] = set()


def _middle(values: Any, shape: Sequence[int]) -> Any:
    """A first row is often padding."""
    rows = math.ceil(_SIGNS / math.prod(shape[1:]))
    start = min(shape[0] // 2, shape[0] - rows)
    return values[start : start + rows]


def _mark(values: Any, shape: Sequence[int]) -> tuple[int, bytes] | None:
    if math.prod(shape) < _SIGNS:
        return None
    part = _middle(values, shape).reshape(-1)[:_SIGNS].tolist()
    signs = bytes(math.copysign(1, value) < 0 for value in part)
    return (math.prod(shape), signs) if len(set(signs)) > 1 else None


def is_loaded(values: Tensor) -> bool:
    return values.is_floating_point() and (mark := _mark(values, values.shape)) is not None and mark in _marks


def _is_building() -> bool:
    return not position().backwards and thread.fetch is None


@stage.unwatched
def _note(loaded: Any) -> None:
    tensors = (tensor for _, tensor in tensors_in(loaded) if is_at_hand(tensor) and tensor.is_floating_point())
    _marks.update(_mark(tensor, tensor.shape) for tensor in tensors)
    if isinstance(loaded, np.ndarray) and loaded.dtype.kind == "f":
        _marks.add(_mark(loaded, loaded.shape))


def _load(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    loaded = call(*args, **kwargs)
    if _is_building():
        _note(loaded)
    return loaded


def _open(call: Call, /, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_building():
        with call(filename, "pt") as file:
            for stored in map(file.get_slice, file.keys()):
                if stored.get_dtype() in ("F64", "F32", "F16", "BF16"):
                    _marks.add(_mark(stored, stored.get_shape()))
    return call(filename, *args, **kwargs)


def install() -> None:
    intercept("torch.serialization:load", Layer.REPLAY, _load)
    intercept("numpy:load", Layer.REPLAY, _load)
    intercept("safetensors:safe_open", Layer.REPLAY, _open)
