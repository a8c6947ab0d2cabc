"""Deals the lead's rows to a loop that has no loader, where the script selects a batch from its data."""

import collections
import copy
import functools
import sys
import zlib
from collections.abc import Callable, Hashable, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent import loop, replay
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import current_samples, inputs, saved_bytes, stage
from samerun._agent.skim.session import is_near
from samerun._agent.user_code import Stack, is_users, user_stack
from samerun._core.replay import Sample
from samerun._tensors.access import children, raw_bytes
from samerun._tensors.sketches import as_array, of_array

_INTO_PIECES = frozenset({"chunk", "split", "tensor_split", "unbind"})
_FROM_A_TENSOR = frozenset({"__getitem__", "gather", "index_select", "narrow", "take", *_INTO_PIECES})
_FROM_ROWS = frozenset(
    {"as_tensor", "asarray", "cat", "from_numpy", "new_tensor", "pad_sequence", "stack", "tensor", "vstack"}
)
_PASSING_ON = ("samerun.", "torch._tensor", "torch.overrides", "torch.nn.utils.rnn", "torch.utils.data._utils.collate")
_MOST_ROWS = 200_000
_MOST_BYTES = 1 << 28

# A batch's rows by its list of ids, which is kept alive beside them. Each selection adds a part to them.
_described: dict[tuple[int, int, int], tuple[list[int], Sample]] = {}
_batches: dict[int, list[int]] = {}
_lately: collections.deque[tuple[int, Tensor]] = collections.deque(maxlen=16)
_sites: dict[str, list[Hashable]] = {}
_selected: collections.Counter[Hashable] = collections.Counter()
_in_window: collections.Counter[tuple[int, Stack]] = collections.Counter()
# What was computed after the forward pass began. It may come from the model, and so is never replaced.
_computed = WeakIdKeyDictionary()
_forward_window = -1


def deal(tensor: Tensor, ids: list[int], loader: int, name: str) -> Tensor:
    """The lead's rows for these ids, once its own are described. It stays as it is where the lead has none."""
    rows = tensor.detach().movedim(stage.told.axis, 0).cpu().contiguous()
    for place, (sample, row) in enumerate(zip(ids, as_array(rows), strict=True)):
        if (loader, id(ids), place) not in _described:
            _described[loader, id(ids), place] = ids, Sample(loader, sample, [])
            stage.report.samples.append(_described[loader, id(ids), place][1])
        _described[loader, id(ids), place][1].summary.append(of_array(row))
        _described[loader, id(ids), place][1].selections.append(name)
    if stage.told.pin and name not in stage.told.pin.selections:
        return tensor
    own = bytes(raw_bytes(rows))
    width = len(own) // len(ids)
    offers = ((sample, functools.partial(bytes, own[n * width : (n + 1) * width])) for n, sample in enumerate(ids))
    theirs = [saved_bytes.content_of(f"row {loader} {name}", *offer) for offer in offers]
    # A copy would no longer be a view, and what has as many rows as a batch may be a slice of a gradient buffer.
    if any(row is None or len(row) != width for row in theirs) or (given := b"".join(theirs)) == own:  # type: ignore[arg-type]
        return tensor
    dealt = torch.empty_like(rows)
    raw_bytes(dealt)[:] = given
    return torch.empty_like(tensor).copy_(dealt.movedim(0, stage.told.axis))


def _has_rows(value: Any, count: int) -> bool:
    axis = stage.told.axis
    return type(value) is Tensor and value.dim() > axis and value.shape[axis] == count and not value.requires_grad


def deal_nested(data: Any, ids: list[int], loader: int, name: str) -> Any:
    if isinstance(data, Tensor):
        return deal(data, ids, loader, name) if _has_rows(data, len(ids)) else data
    dealt = {key: deal_nested(child, ids, loader, f"{name}.{key}") for key, child in children(data)}
    if isinstance(data, MutableMapping):
        data = copy.copy(data)
        data.update(dealt)
    elif isinstance(data, list | tuple):
        return type(data)(*dealt.values()) if hasattr(data, "_fields") else type(data)(dealt.values())
    return data


def _holds_indices(tensor: Any) -> bool:
    """The lead's indices would point elsewhere in a rank's own data, so only what they select is dealt."""
    is_integer = isinstance(tensor, Tensor) and tensor.dtype in (torch.int64, torch.int32)
    # Most tensors of tokens or labels repeat one early on.
    parts = (tensor.reshape(-1)[:1024], tensor) if is_integer and tensor.numel() > 4 else ()
    return bool(parts) and all(len(part.unique()) == part.numel() for part in parts)


def _deal_next(result: Any, source: Any, site: Hashable) -> Any:
    number = _selected[site]
    ids = _batches.get(number) or current_samples.loose_ids(number)
    if not ids or not _has_rows(result, len(ids)) or _holds_indices(source if isinstance(source, Tensor) else result):
        return result
    _selected[site] += 1
    if not is_near() or _has_rows(source, len(ids)) or (not isinstance(source, Tensor) and _is_dealt(result, number)):
        return result
    # By its kind and order, and not its line, which another commit may have moved.
    kind = f"{result.dtype} {result.dim()}"
    alike = _sites.setdefault(kind, [])
    if site not in alike:
        alike.append(site)
    name = f"{kind} {alike.index(site)}"
    if name not in stage.report.sources:
        stage.report.sources[name] = _rows_in(source, result)
    dealt = deal(result, _batches.setdefault(number, ids), 0, name)
    _lately.append((number, dealt))
    return dealt


def _is_dealt(rows: Tensor, number: int) -> bool:
    """The script has taken an earlier selection apart, and put it together again."""
    alike = (
        other for batch, other in _lately if (batch, other.dtype, other.device) == (number, rows.dtype, rows.device)
    )
    return any(map(rows.equal, alike))


def _rows_in(source: Any, selected: Tensor) -> list[int]:
    """Empty unless the selection is of whole rows."""
    if type(source) is not Tensor or stage.told.axis or source.shape[1:] != selected.shape[1:]:
        return []
    data = raw_bytes(source) if 0 < len(source) <= _MOST_ROWS and source.nbytes <= _MOST_BYTES else b""
    width = len(data) // len(source) if data else 0
    return sorted({zlib.crc32(data[start : start + width]) for start in range(0, len(data), width or 1)})


def _select(name: str, source: Any, result: Any) -> Any:
    pieces = result if name in _INTO_PIECES else (result,)
    if not pieces or type(pieces[0]) is not Tensor or (isinstance(source, Tensor) and source in _computed):
        return result
    if name in _INTO_PIECES and len(pieces) <= len(stage.told.deals):
        return result
    # That joins columns of rows which have been selected already.
    if name == "cat" and _has_rows(source[0], result.shape[stage.told.axis] if result.dim() > stage.told.axis else -1):
        return result
    stack = user_stack()
    earlier = _in_window[position().backwards, stack]
    _in_window[position().backwards, stack] += 1
    site = Path(stack[0].file).name, stack[0].line, stack[0].column, str(pieces[0].dtype), pieces[0].dim(), earlier
    dealt = tuple(_deal_next(piece, source, site) for piece in pieces)
    return dealt if name in _INTO_PIECES else dealt[0]


def _is_selecting() -> bool:
    if not stage.told.substitute or not torch.is_grad_enabled() or thread.drawing:
        return False
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__", "").startswith(_PASSING_ON):
        if frame.f_globals["__name__"].startswith((replay.__name__, loop.__name__)) or is_users(frame):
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
            result = _select(name, args[name == "new_tensor"], result)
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
    if current_samples.has_no_loader() and (stage.told.substitute or stage.told.traced_turn is not None):
        steps.forward_begins.connect(_forward)
        intercept("torch:from_numpy", Layer.REPLAY, _from_numpy)
        torch._C._push_on_torch_function_stack(_Selections())
