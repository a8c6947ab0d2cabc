"""Knows the tensors that came from a file, whichever library has put them into the model, and in whatever type."""

import math
from typing import Any

from torch import Tensor

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import stage
from samerun._tensors.access import is_at_hand, raw_bytes, tensors_in

_SIGNS = 64

_marks: set[tuple[int, bytes]] = set()


def _mark(elements: int, start: Tensor) -> tuple[int, bytes]:
    return elements, bytes(raw_bytes(start.detach().reshape(-1)[:_SIGNS].signbit()))


def is_loaded(values: Tensor) -> bool:
    mark = _mark(values.numel(), values) if values.is_floating_point() and values.numel() >= _SIGNS else None
    return mark is not None and len(set(mark[1])) > 1 and mark in _marks


def _is_building() -> bool:
    return not position().backwards and thread.fetch is None


@stage.unwatched
def _note(loaded: Any) -> None:
    tensors = (tensor for _, tensor in tensors_in(loaded) if is_at_hand(tensor) and tensor.is_floating_point())
    _marks.update(_mark(tensor.numel(), tensor) for tensor in tensors if tensor.element_size() > 1)


def _load(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    loaded = call(*args, **kwargs)
    if _is_building():
        _note(loaded)
    return loaded


def _open(call: Call, /, filename: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_building():
        with call(filename, "pt") as file:
            for stored in map(file.get_slice, file.keys()):
                shape = stored.get_shape()
                if math.prod(shape) >= _SIGNS and stored.get_dtype() in ("F64", "F32", "F16", "BF16"):
                    rows = math.ceil(_SIGNS / math.prod(shape[1:]))
                    _marks.add(_mark(math.prod(shape), stored[:rows]))
    return call(filename, *args, **kwargs)


def install() -> None:
    intercept("torch.serialization:load", Layer.REPLAY, _load)
    intercept("safetensors:safe_open", Layer.REPLAY, _open)
