"""Reads record files. Whatever a file holds, the answer is a `Stream` or a `SamerunError`."""

import collections
import contextlib
import gc
import itertools
import typing
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from samerun._core.errors import SamerunError
from samerun._core.record.layout import (
    FRAME,
    LARGEST_CONTENT,
    LARGEST_FILE,
    LONGEST_LINE,
    MOST_EVENTS,
    STATUS_WIDTH,
    SUFFIX,
    TITLE,
)
from samerun._core.record.schema import FORMAT, Event, Note, Status, Step
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream

MOST_EVENTS_IN_A_RUN = 64_000_000
# Of one optimizer. The recorder writes ever fewer steps, and would need a trillion to come to this many.
_MOST_DENSE_STEPS = 2**15
_STEPS_FOR_EACH_DOUBLING = 2**10
_MOST_SHARED_STEPS = 2**17

_PIECE = 2**20


class _Glance(msgspec.Struct, gc=False):
    """As much of a step as tells whether to read it."""

    optimizer: int
    update: float | None = None


_LINES = msgspec.json.Decoder(tuple[str, msgspec.Raw])
_GLANCE = msgspec.json.Decoder(_Glance)
_DECODERS = {kind.__name__: msgspec.json.Decoder(kind) for kind in typing.get_args(Event)}


def record_files(folder: Path) -> list[Path]:
    """Subfolders count, so that the folders of several nodes can be put side by side."""
    # macOS puts a `._` file of attributes beside each file that it archives or copies to another system.
    return sorted(path for path in folder.rglob(f"*{SUFFIX}") if not path.name.startswith("._"))


def read_run(folder: Path) -> Run:
    if not folder.is_dir():
        raise SamerunError(f"{folder} is not a folder. A record is the folder that `samerun record -o` wrote.")
    files = [path for path in record_files(folder) if path.is_file()]
    if not files:
        raise SamerunError(
            f"{folder} holds no record (no *{SUFFIX} file). Make one with `samerun record -o DIR -- CMD`."
        )
    # Counting is many times quicker than reading, so what is too large is refused before the work.
    if any(events > MOST_EVENTS_IN_A_RUN for events in itertools.accumulate(map(_count, files))):
        raise SamerunError(f"{folder} has over {MOST_EVENTS_IN_A_RUN:,} events. Report on the files of fewer nodes.")
    # Events hold no cycles, so the collector would search millions of them, again and again, in vain.
    collects = gc.isenabled()
    gc.disable()
    shared: dict[bytes, Step] = {}
    try:
        return Run([stream for path in files if (stream := read_stream(path, shared))], folder)
    finally:
        if collects:
            gc.enable()


def read_status(path: Path) -> Status | None:
    """None while the file is too new to have one."""
    try:
        with path.open("rb") as file:
            file.readline(64)
            return _status(file)
    except OSError:
        return None


def read_stream(path: Path, shared: dict[bytes, Step] | None = None) -> Stream | None:
    """None for a file that was cut off before its first event. Ranks mostly write equal steps, and share them."""
    with _opened(path) as (status, text):
        events = list(_events(text, {} if shared is None else shared))
        return Stream(path, events, status) if events else None


def _count(path: Path) -> int:
    with _opened(path) as (_, text):
        return sum(block.count(b"\n") + 1 for block in text)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Status, Iterable[bytes]]]:
    try:
        size = path.stat().st_size
        if size > LARGEST_FILE:
            raise SamerunError(f"{path} is {size >> 20} MB, and a record file is at most {LARGEST_FILE >> 20} MB.")
        with path.open("rb") as file:
            is_begun = _has_title(path, file.readline(64))
            yield _status(file) or Status(), blocks(path, file) if is_begun else ()
    except MemoryError:
        raise SamerunError(f"Memory ran out while reading {path}. Report on the files of fewer nodes.") from None
    except OSError as error:
        raise SamerunError(f"cannot read {path}: {error.strerror}") from error
    except (msgspec.MsgspecError, zlib.error, ValueError) as error:
        raise SamerunError(f"{path} is damaged: {error}. Copy or record it again.") from error


def _has_title(path: Path, line: bytes) -> bool:
    if not line.endswith(b"\n") and (TITLE + str(FORMAT).encode()).startswith(line):
        return False
    version = line.removeprefix(TITLE).strip()
    if not line.startswith(TITLE) or not version.isdigit() or int(version) < 1:
        raise SamerunError(f"{path} is not a samerun record.")
    if int(version) > FORMAT:
        raise SamerunError(
            f"{path} is in record format {int(version)}, and this samerun reads up to format {FORMAT}. Upgrade samerun."
        )
    return True


def _status(file: BinaryIO) -> Status | None:
    try:
        return msgspec.json.decode(file.read(STATUS_WIDTH), type=Status)
    except (msgspec.MsgspecError, ValueError):
        return None


def _events(text: Iterable[bytes], shared: dict[bytes, Step]) -> Iterator[Event]:
    seen: dict[int, int] = collections.defaultdict(int)
    passed_over: dict[int, msgspec.Raw] = {}
    for block in text:
        for name, fields in _LINES.decode_lines(block):
            if name != "Step":
                # A later release may add kinds of event within this format.
                if name in _DECODERS:
                    yield _DECODERS[name].decode(fields)
                continue
            glance = _GLANCE.decode(fields)
            place = seen[glance.optimizer]
            seen[glance.optimizer] = place + 1
            if place >= _MOST_DENSE_STEPS:
                if glance.update is None and place % (1 << (place // _STEPS_FOR_EACH_DOUBLING).bit_length() >> 1):
                    passed_over[glance.optimizer] = fields
                    continue
                passed_over.pop(glance.optimizer, None)
            if (step := shared.get(line := bytes(fields))) is None:
                step = _DECODERS["Step"].decode(line)
                if len(shared) < _MOST_SHARED_STEPS:
                    shared[line] = step
            yield step
    yield from map(_DECODERS["Step"].decode, passed_over.values())
    if max(seen.values(), default=0) > _MOST_DENSE_STEPS:
        yield Note("steps", f"Past {_MOST_DENSE_STEPS:,} steps, the learning rates of ever fewer steps were compared.")


def blocks(path: Path, file: BinaryIO) -> Iterator[bytes]:
    """Each is some whole lines. A last frame or line that was cut off is left out."""
    unfinished: list[bytes] = []
    content = events = 0
    for piece in _pieces(file):
        content, events = content + len(piece), events + piece.count(b"\n")
        if content > LARGEST_CONTENT:
            raise SamerunError(f"{path} unpacks to over {LARGEST_CONTENT >> 20} MB, more than a record can hold.")
        if events > MOST_EVENTS:
            raise SamerunError(f"{path} has over {MOST_EVENTS:,} events, more than a record can hold.")
        whole, end, rest = piece.rpartition(b"\n")
        if end:
            yield b"".join([*unfinished, whole])
            unfinished = []
        unfinished.append(rest)
        if sum(map(len, unfinished)) > LONGEST_LINE:
            raise SamerunError(f"{path} has an event of over {LONGEST_LINE >> 20} MB, more than a record can hold.")


def _pieces(file: BinaryIO) -> Iterator[bytes]:
    inflate = zlib.decompressobj()
    while len(head := file.read(FRAME.size)) == FRAME.size:
        length, checksum = FRAME.unpack(head)
        payload = file.read(min(length, LARGEST_FILE))
        if len(payload) < length:
            return
        if not payload or zlib.crc32(payload) != checksum:
            # A node that loses power leaves a file at its full length, with zeros where the last writes should be.
            if not payload[-1:].strip(b"\0") and not file.read().strip(b"\0"):
                return
            raise ValueError(f"the frame that ends at byte {file.tell()} fails its checksum")
        # In slices, since zlib copies whatever input is left over after each piece.
        for start in range(0, length, _PIECE):
            rest = payload[start : start + _PIECE]
            while piece := inflate.decompress(rest, _PIECE):
                yield piece
                rest = inflate.unconsumed_tail
