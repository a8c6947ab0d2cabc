"""Deals the lead's rows to a loop that has no loader, where the script selects a batch from its data."""

import collections
import copy
import sys
from collections.abc import Callable, Hashable, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from samerun.inject.frames import Stack, is_users, user_stack
from samerun.inject.intercept import Call, Layer, intercept
from samerun.loop import steps
from samerun.loop.signals import position, thread
from samerun.loop.tensors import children, raw_bytes
from samerun.replay.inside import inputs, stage, store

_FROM_A_TENSOR = frozenset({"__getitem__", "index_select", "narrow", "split"})
_FROM_ROWS = frozenset({"stack", "tensor", "as_tensor", "from_numpy"})

_selected: collections.Counter[Hashable] = collections.Counter()
_in_window: collections.Counter[tuple[int, Stack]] = collections.Counter()
# What was computed after the forward pass began. It may come from the model, and so is never replaced.
_computed = WeakIdKeyDictionary()
_forward_window = -1


def deal(tensor: Tensor, ids: list[int], name: Hashable) -> Tensor:
    """The lead's rows for these ids, or the tensor itself where they are missing or of another shape."""
    rows = tensor.detach().movedim(stage.told.axis, 0).cpu()
    dealt = torch.empty_like(rows, memory_format=torch.contiguous_format)
    for sample, own, row in zip(ids, rows, dealt, strict=True):
        path = store.path_of("row", name, sample)
        if stage.told.lead and not path.exists():
            store.publish(path, raw_bytes(own))
        if not path.exists() or path.stat().st_size != row.numel() * row.element_size():
            return tensor
        raw_bytes(row)[:] = path.read_bytes()
    # A copy would no longer be a view, and what has as many rows as a batch may be a slice of a gradient buffer.
    if torch.equal(dealt, rows):
        return tensor
    return torch.empty_like(tensor).copy_(dealt.movedim(0, stage.told.axis))


def _has_rows(value: Any, count: int) -> bool:
    axis = stage.told.axis
    return type(value) is Tensor and value.dim() > axis and value.shape[axis] == count and not value.requires_grad


def deal_nested(data: Any, ids: list[int], name: str) -> Any:
    if isinstance(data, Tensor):
        return deal(data, ids, name) if _has_rows(data, len(ids)) else data
    dealt = {key: deal_nested(child, ids, f"{name}.{key}") for key, child in children(data)}
    if isinstance(data, MutableMapping):
        data = copy.copy(data)
        data.update(dealt)
    elif isinstance(data, list | tuple):
        return type(data)(*dealt.values()) if hasattr(data, "_fields") else type(data)(dealt.values())
    return data


def _holds_indices(tensor: Any) -> bool:
    """The lead's indices would point elsewhere in a rank's own data, so only what they select is dealt."""
    is_integer = isinstance(tensor, Tensor) and tensor.dim() == 1 and tensor.dtype in (torch.int64, torch.int32)
    return is_integer and len(tensor) > 4 and len(tensor.unique()) == len(tensor)


def _deal_next(result: Any, source: Any, site: Hashable) -> Any:
    batches = stage.deals()[0].batches if stage.deals() else []
    ids = batches[_selected[site]] if _selected[site] < len(batches) else []
    if not ids or not _has_rows(result, len(ids)) or _holds_indices(source if isinstance(source, Tensor) else result):
        return result
    _selected[site] += 1
    dealt = deal(result, ids, site) if stage.told.lead or not _has_rows(source, len(ids)) else result
    return result if _has_rows(source, len(ids)) else dealt


def _select(name: str, source: Any, result: Any) -> Any:
    pieces = result if name == "split" else (result,)
    if not pieces or type(pieces[0]) is not Tensor or (isinstance(source, Tensor) and source in _computed):
        return result
    if name == "split" and len(pieces) <= len(stage.told.deals):
        return result
    stack = user_stack()
    earlier = _in_window[position().backwards, stack]
    _in_window[position().backwards, stack] += 1
    site = Path(stack[0].file).name, stack[0].line, stack[0].column, str(pieces[0].dtype), pieces[0].dim(), earlier
    dealt = tuple(_deal_next(piece, source, site) for piece in pieces)
    return dealt if name == "split" else dealt[0]


def _is_selecting() -> bool:
    if not stage.told.deal_rows or not torch.is_grad_enabled() or thread.drawing:
        return False
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith(("samerun.", "torch._tensor", "torch.overrides")):
        if frame.f_globals["__name__"].startswith(("samerun.replay", "samerun.loop")) or is_users(frame):
            break
        frame = frame.f_back
    return is_users(frame)


def _is_outside_the_model() -> bool:
    return not (thread.module_depth or position().stepping or steps.in_backward() or thread.fetch is not None)


class _Selections(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not _is_outside_the_model():
            return result
        name = getattr(func, "__name__", "")
        if name in _FROM_A_TENSOR | _FROM_ROWS and args and _is_selecting():
            result = _select(name, args[0], result)
        if isinstance(result, Tensor):
            if _forward_window == position().backwards:
                _computed[result] = True
            if result.requires_grad:
                inputs.note_operands(name, args)
        return result


def _from_numpy(call: Call, /, array: Any) -> Any:
    result = call(array)
    return _select("from_numpy", array, result) if _is_outside_the_model() and _is_selecting() else result


def _forward(forward: steps.Forward) -> None:
    global _forward_window
    if forward.with_gradients:
        _forward_window = position().backwards


def install() -> None:
    if stage.has_no_loader():
        steps.forward_begins.connect(_forward)
        intercept("torch:from_numpy", Layer.REPLAY, _from_numpy)
        torch._C._push_on_torch_function_stack(_Selections())
