"""Keeps the lines with numbers that the script prints, logs or writes to a text file, and what it gives a tracker."""

import io
import numbers
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from samerun._agent import frameworks, manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches, loaders
from samerun._agent.loop.batches import Pass
from samerun._agent.loop.signals import thread
from samerun._agent.replay import stage
from samerun._core.replay import COLLECTED, Frame, Line

_LONGEST_LINE = 2000
_MOST_LINES_IN_A_TURN = 4000
_MOST_METRICS = 256
_DIGIT = re.compile(r"\d|nan|inf")
# For each pass: the turn of its last batch, and how many lines there were by then.
_last_batch: weakref.WeakKeyDictionary[Pass, tuple[int, int]] = weakref.WeakKeyDictionary()
# By a metric's name: where the script gave it to a framework, which reports it from its own code.
_logged: dict[str, Frame | None] = {}
_listeners: weakref.WeakSet["_Listener"] = weakref.WeakSet()


def note(text: str) -> None:
    if thread.fetch is not None or not _DIGIT.search(text) or not stage.in_range():
        return
    lines = stage.report.lines
    given_at = next((frame for name, frame in _logged.items() if name in text), None)
    lines.append(Line(stage.turn(), text[:_LONGEST_LINE], given_at or stage.here()))
    # A summary comes first or last.
    if len(lines) > _MOST_LINES_IN_A_TURN and lines[-_MOST_LINES_IN_A_TURN - 1].turn == stage.turn():
        del lines[-_MOST_LINES_IN_A_TURN // 2]


class _Listener:
    """Makes lines of what is written to one file."""

    def __init__(self) -> None:
        self._pending = ""
        _listeners.add(self)

    def hear(self, text: Any) -> None:
        # A progress bar redraws itself whenever it likes. What it is given is heard where it is set.
        if isinstance(text, str) and "\r" not in text.replace("\r\n", ""):
            *lines, self._pending = (self._pending[:_LONGEST_LINE] + text).split("\n")
            for line in lines:
                note(line.rstrip("\r"))

    def end(self) -> None:
        """JSON ends without a new line."""
        self.hear("\n")


class _HeardFile(io.TextIOWrapper):
    listener: _Listener

    def write(self, text: str) -> int:
        self.listener.hear(text)
        return super().write(text)

    def close(self) -> None:
        self.listener.end()
        super().close()


def _listen(stream: io.TextIOWrapper) -> None:
    listener, write = _Listener(), stream.write

    def heard(text: Any) -> int:
        listener.hear(text)
        return write(text)

    vars(stream)["write"] = heard


def _open(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    file = call(*args, **kwargs)
    if type(file) is not io.TextIOWrapper or not file.writable() or str(file.name).startswith(stage.told.output):
        return file
    mode, newline = file.mode, args[5] if len(args) > 5 else kwargs.get("newline")
    options = file.encoding, file.errors, newline, file.line_buffering
    heard = _HeardFile(file.detach(), *options)
    vars(heard).update(mode=mode, listener=_Listener())
    return heard


def _finish() -> None:
    for listener in list(_listeners):
        listener.end()


def _evaluation_goes_on(source: Pass) -> None:
    """What is reported between an evaluation's batches is of one rank's batch, or of those so far."""
    lines = stage.report.lines
    turn, count = _last_batch.get(source, (-1, 0))
    if turn == stage.turn() and source.evaluates:
        del lines[count:]
    _last_batch[source] = stage.turn(), len(lines)


def _delivered(batch: batches.Batch) -> None:
    if batch.source is not None:
        _evaluation_goes_on(batch.source)


def _values(value: Any, name: str = "", depth: int = 0) -> Iterator[str]:
    if isinstance(value, Tensor) and value.numel() == 1 and type(value) is Tensor:
        value = value.item()
    if isinstance(value, numbers.Real):
        yield f"{name} {float(value)!r}".strip()
    elif isinstance(value, Mapping) and depth < 3:
        for key, member in value.items():
            yield from _values(member, f"{name} {key}".strip(), depth + 1)


def _tracked(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    name = next((value for value in args if isinstance(value, str)), "")
    found = [text for value in (*args, kwargs) for text in _values(value, name)]
    for text in found or [name]:
        note(text)
    return call(*args, **kwargs)


def _log(call: Call, owner: Any, /, name: str, *args: Any, **kwargs: Any) -> Any:
    if name not in _logged and len(_logged) < _MOST_METRICS:
        # Longest first, since one name may be a part of another.
        known = {**_logged, name: stage.here()}
        _logged.clear()
        _logged.update(sorted(known.items(), key=lambda pair: -len(pair[0])))
    return call(owner, name, *args, **kwargs)


def collected(metrics: Mapping[str, Any]) -> None:
    for text in _values(metrics):
        note(f"{COLLECTED} {text}")


def unheard(run: Callable[[], Any]) -> Any:
    count = len(stage.report.lines)
    result = run()
    del stage.report.lines[count:]
    return result


def install() -> None:
    batches.delivered.connect(_delivered)
    stage.finishing.connect(_finish)
    loaders.pass_ended.connect(_evaluation_goes_on)
    for stream in {sys.stdout, sys.stderr}:
        if isinstance(stream, io.TextIOWrapper):
            _listen(stream)
    intercept("builtins:open", Layer.REPLAY, _open)
    for target in manifest.REPORTING:
        intercept(target, Layer.REPLAY, _tracked)
    for target in frameworks.every(lambda one: one.logging_a_metric):
        intercept(target, Layer.REPLAY, _log)
