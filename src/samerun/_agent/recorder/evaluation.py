"""Records how ranks combine their results during and after an evaluation pass."""

import collections
import contextlib
import os
import re
import stat
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samerun._agent import frameworks
from samerun._agent.loop import batches, steps
from samerun._agent.loop.batches import Batch, feed
from samerun._agent.loop.signals import position
from samerun._agent.recorder import collectives, samples
from samerun._agent.recorder.recording import guarded, is_checking, recorder
from samerun._agent.user_code import is_standard_library, is_users
from samerun._core.record import schema
from samerun._tensors import fingerprints
from samerun._tensors.access import children
from samerun._tensors.sample_axis import rows_of

# For each collective that combines values: the place and name of the argument that a rank gives.
_COMBINING = {
    "all_reduce": (0, "tensor"),
    "all_reduce_coalesced": (0, "tensors"),
    "reduce": (0, "tensor"),
    "all_gather": (1, "tensor"),
    "all_gather_into_tensor": (1, "input_tensor"),
    "all_gather_single": (1, "input_tensor"),
    "all_gather_object": (1, "obj"),
    "gather": (0, "tensor"),
    "gather_object": (0, "obj"),
    "send": (0, "tensor"),
    "recv": (0, "tensor"),
}
_SUMS = frozenset({"sum", "mean", "count_nonzero", "bincount"})
_MOST_WINDOWS = 128
_MOST_LOOSE_WINDOWS = 4
_MOST_EVENTS = 24
_MOST_COUNTS = 16
_EARLIER_SECONDS = 2
_READERS = ("samerun", "torch", "numpy", "pandas")


class _Window:
    """From an evaluation's first batch to the next backward pass."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.opened = 0
        self.events: collections.deque[schema.Event] = collections.deque(maxlen=_MOST_EVENTS)
        self.uses: list[schema.RowUse] = []
        self.watch: _RowWatch | None = None
        self.began = 0.0
        # After a barrier: the files that were read, and are newer than the evaluation's start.
        self.files: set[str] | None = None
        self.audits = False


class _RowWatch(TorchFunctionMode):
    """Whether padded rows count depends on what the script does with a gather's result: cut it, or sum it."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and isinstance(args[0], Tensor) and isinstance(result, Tensor):
            _note_use(getattr(func, "__name__", ""), args[0], result)
        return result


@guarded
def _note_use(name: str, given: Tensor, result: Tensor) -> None:
    window = recorder().state(_Window)
    if window.step is None or given.is_nested or not given.dim() or len(window.uses) >= 4 * _MOST_EVENTS:
        return
    if name in _SUMS and (result.dim() == 0 or len(result) != len(given)):
        use = schema.RowUse(window.step, len(given), None)
    elif name not in _SUMS and result.dim() and len(result) < len(given) and result.numel() < given.numel():
        use = schema.RowUse(window.step, len(given), len(result))
    else:
        return
    if use not in window.uses:
        window.uses.append(use)


def _stop_watching() -> None:
    """Before any module runs: a function mode turns off fast paths, and so would change its result."""
    window = recorder().state(_Window)
    if window.watch is not None:
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not window.watch:
                torch._C._push_on_torch_function_stack(mode)
        window.watch = None
        batches.delivered.release(_delivered)


@guarded
def close_window() -> None:
    window = recorder().state(_Window)
    if window.step is not None:
        _stop_watching()
        if window.files:
            # The ranks' files have one name but for a number.
            alike = collections.Counter(re.sub(r"\d+", "", name) for name in window.files)
            window.events.append(schema.FilesRead(window.step, max(alike.values())))
        for event in (*window.events, *window.uses):
            recorder().add(event)
        window.step, window.uses, window.files = None, [], None
        window.events.clear()
        steps.backward_begins.release(close_window)


@guarded
def _forward(forward: steps.Forward) -> None:
    window = recorder().state(_Window)
    if window.watch is not None:
        _stop_watching()
    if forward.with_gradients and forward.module.training:
        return
    uses = {source.queue[0].use for source in feed().passes if source.queue and source.evaluates}
    loose = "evaluated" not in uses and not (forward.with_gradients or forward.module.training)
    if window.step is None and window.opened < _MOST_WINDOWS and (loose or "evaluated" in uses):
        window.step, window.opened, window.began = position().steps, window.opened + 1, time.time()
        steps.backward_begins.connect(close_window)
    wanted = loose and window.step is not None and window.opened <= _MOST_LOOSE_WINDOWS
    if wanted and (rows := rows_of([tensor for _, tensor in forward.inputs])):
        samples.write(Batch(len(rows[0]), rows=rows, shape=tuple(rows[0].shape), stack=forward.stack), False)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], place: int, name: str) -> Any:
    return args[place] if place < len(args) else kwargs.get(name)


def _digest(value: Any) -> int | None:
    if type(value) is Tensor and value.layout is torch.strided:
        return fingerprints.of_tensor(value)
    return None


def _whole_numbers(value: Any, depth: int = 0) -> list[int]:
    if type(value) is Tensor and value.layout is torch.strided and not value.is_complex():
        value = value.detach().reshape(-1).tolist() if value.numel() <= _MOST_COUNTS else []
    if isinstance(value, int | float):
        return [int(value)] if 1 < value < 2**53 and value == int(value) else []
    members = children(value) if depth < 3 else []
    return (
        [n for _, member in members for n in _whole_numbers(member, depth + 1)] if len(members) <= _MOST_COUNTS else []
    )


@guarded
def _combining(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    window = recorder().state(_Window)
    if window.step is None or name not in _COMBINING or _is_a_frameworks_own():
        return
    _stop_watching()
    given = _argument(args, kwargs, *_COMBINING[name])
    event = schema.Reduction(window.step, name, recorder().status.site, _digest(given))
    event.counts = _whole_numbers(given) if "gather" not in name or _is_scalar(given) else []
    with contextlib.suppress(TypeError):
        event.rows = len(given)
    window.events.append(event)


@guarded
def _meeting(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Ranks may hand over their results in files. An audit hook cannot be removed, so a real run gets none."""
    window = recorder().state(_Window)
    if "barrier" not in name or window.step is None or window.events or not is_checking():
        return
    window.files = window.files or set()
    if not window.audits:
        window.audits = True
        sys.addaudithook(lambda event, given: _note_file(window, *given) if event == "open" else None)


def _note_file(window: _Window, path: Any, mode: Any, flags: int) -> None:
    if window.files is not None and not isinstance(path, int) and flags & os.O_ACCMODE == os.O_RDONLY:
        with contextlib.suppress(OSError, ValueError):
            found = os.stat(path)  # noqa: PTH116  (it may be bytes)
            # Another rank may have begun its evaluation a little earlier.
            is_new = stat.S_ISREG(found.st_mode) and found.st_size and found.st_mtime > window.began - _EARLIER_SECONDS
            if is_new and not os.fsdecode(path).endswith(".py") and _is_read_by_user():
                window.files.add(os.fsdecode(path))


def _is_read_by_user() -> bool:
    """Not by a framework, which reads its own logs and checkpoints again."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = (frame.f_globals.get("__name__") or "").partition(".")[0]
        if package not in _READERS and not is_standard_library(frame.f_code.co_filename):
            return is_users(frame)
    return False


def _is_a_frameworks_own() -> bool:
    callers = {(Path(f.f_code.co_filename).name, f.f_code.co_name) for f, _ in traceback.walk_stack(sys._getframe())}
    return any(framework.reduces_for_itself(callers) for framework in frameworks.ALL)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)


@guarded
def _combined(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    window = recorder().state(_Window)
    if window.step is not None and "gather" in name and window.watch is None:
        window.watch = _RowWatch()
        torch._C._push_on_torch_function_stack(window.watch)
        batches.delivered.connect(_delivered)


@guarded
def _delivered(batch: Batch) -> None:
    _stop_watching()


def install() -> None:
    steps.forward_begins.connect(_forward)
    collectives.begins.connect(_combining)
    collectives.ended.connect(_meeting)
    collectives.ended.connect(_combined)
