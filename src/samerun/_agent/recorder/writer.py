"""Writes one process's record file."""

import dataclasses
import errno
import functools
import json
import os
import zlib
from pathlib import Path
from typing import Any

from samerun._core.record.layout import FRAME, LARGEST_CONTENT, LARGEST_FILE, MOST_EVENTS, STATUS_WIDTH, SUFFIX, TITLE
from samerun._core.record.schema import FORMAT, Event, Status


@functools.cache
def _defaults(kind: type) -> dict[str, Any]:
    fields = dataclasses.fields(kind)
    return {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}


def _fields(event: Any) -> dict[str, Any]:
    defaults = _defaults(type(event))  # type: ignore[arg-type]
    return {name: value for name, value in vars(event).items() if value != defaults[name]}


_encode = json.JSONEncoder(separators=(",", ":"), default=_fields, allow_nan=False).encode
# Written in every step, so not through `json`. Its strings are samerun's own words, and need no escaping.
_STATUS = _encode({f.name: "%s" if f.type is str else "%d" for f in dataclasses.fields(Status)}).replace('"%d"', "%d")


class Writer:
    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # os.urandom leaves the script's generators alone.
        self.path = folder / f"{name}-{os.urandom(4).hex()}{SUFFIX}"
        self._file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        self._deflate = zlib.compressobj(3)
        self._pending: list[Event] = []
        self._is_whole = True
        self._events = self._content = 0
        title = TITLE + f"{FORMAT}\n".encode()
        self._status_at = len(title)
        self._size = os.write(self._file, title + b"{}".ljust(STATUS_WIDTH - 1) + b"\n")

    def add(self, event: Event) -> None:
        self._pending.append(event)

    def flush(self) -> None:
        # After half a frame, another would read as damage. Without one, the file reads as cut off.
        if not (self._pending and self._is_whole):
            return
        events, self._pending = self._pending, []
        lines = "".join(f"{_encode([type(event).__name__, event])}\n" for event in events)
        self._is_whole = False
        payload = self._deflate.compress(lines.encode()) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        frame = FRAME.pack(len(payload), zlib.crc32(payload)) + payload
        self._events += len(events)
        self._content += len(lines)
        self._size += len(frame)
        if self._events > MOST_EVENTS or self._content > LARGEST_CONTENT or self._size > LARGEST_FILE:
            raise OSError(errno.EFBIG, "the record has reached its largest size")
        while frame:
            frame = frame[os.write(self._file, frame) :]
        self._is_whole = True

    def set_status(self, status: Status) -> None:
        text = _STATUS % tuple(vars(status).values())
        os.pwrite(self._file, text.encode().ljust(STATUS_WIDTH - 1), self._status_at)

    def close(self) -> None:
        os.close(self._file)
