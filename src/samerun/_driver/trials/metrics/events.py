"""Scalars in TensorBoard's event files.

TensorBoard's own reader takes longer to import than a study may spend on a run, and installing it changes
which logger Lightning picks. The few fields needed are read here by their protocol buffer numbers.
"""

import mmap
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

_VARINT, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5
_EVENT_STEP, _EVENT_SUMMARY = 2, 5
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_CONTENT, _TENSOR_FLOATS, _TENSOR_DOUBLES = 4, 5, 6
_TENSOR_TYPE, _FORMATS = 1, {1: "<f", 2: "<d"}
# A record is its length, a checksum of that, the event and a checksum of that.
_HEAD, _TAIL = 12, 4
# In this much of a file's start and end, every scalar is read: for a message that lists them, and for the last losses.
_EXCERPT = 100_000


def read_event_files(files: Iterable[Path], wanted: str) -> Iterator[dict[str, float]]:
    """Each writer that is opened on a folder starts a new file in it."""
    longest_word = max(re.findall("[A-Za-z0-9]+", wanted), key=len, default="")
    tags = re.compile(f"{longest_word}|epoch|samples|examples".encode(), re.IGNORECASE)
    for file in files:
        if file.stat().st_size:
            with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
                yield from read_events(content, tags)


def read_events(content: bytes | mmap.mmap, tags: re.Pattern[bytes] = re.compile(b"")) -> Iterator[dict[str, float]]:
    """One record for each step, as far as the file is whole. In its middle, only events that mention `tags`."""
    record: dict[str, float] = {}
    for step, tag, value in _scalars(content, tags):
        if record and (record["step"] != step or tag in record):
            yield record
            record = {}
        record.update({tag: value, "step": float(step)})
    if record:
        yield record


def _scalars(content: bytes | mmap.mmap, tags: re.Pattern[bytes]) -> Iterator[tuple[int, str, float]]:
    at = 0
    while at + _HEAD <= len(content):
        end = at + _HEAD + int.from_bytes(content[at : at + 8], "little")
        if end + _TAIL > len(content):
            return
        is_read = not _EXCERPT < at < len(content) - _EXCERPT or tags.search(content, at, min(end, at + _EXCERPT))
        try:
            event = dict(_fields(content[at + _HEAD : end])) if is_read else {}
            for _, encoded in _fields(event.get(_EVENT_SUMMARY, b"")):
                value = dict(_fields(encoded))
                if (number := _number(value)) is not None:
                    step = _varint(event.get(_EVENT_STEP, b"\0"), 0)[0]
                    yield step, value.get(_VALUE_TAG, b"").decode(errors="replace"), number
        except (IndexError, KeyError, struct.error):
            return
        at = end + _TAIL


def _number(value: dict[int, bytes]) -> float | None:
    if _VALUE_SIMPLE in value:
        return float(struct.unpack("<f", value[_VALUE_SIMPLE])[0])
    tensor = dict(_fields(value.get(_VALUE_TENSOR, b"")))
    layout = _FORMATS.get(tensor.get(_TENSOR_TYPE, b"\0")[0])
    data = tensor.get(_TENSOR_CONTENT) or tensor.get(_TENSOR_FLOATS) or tensor.get(_TENSOR_DOUBLES) or b""
    return float(struct.unpack(layout, data)[0]) if layout and len(data) == struct.calcsize(layout) else None


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == _BYTES:
            size, at = _varint(message, at)
        else:
            size = _varint(message, at)[1] - at if key & 7 == _VARINT else {_DOUBLE: 8, _FLOAT: 4}[key & 7]
        yield key >> 3, message[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 0x80:
            return value, at
