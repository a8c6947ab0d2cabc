"""Reads record files. Whatever a file holds, the answer is a `Stream` or a `SamerunError`."""

import gc
import typing
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from samerun.errors import SamerunError
from samerun.record.layout import FRAME, STATUS_WIDTH, SUFFIX, TITLE
from samerun.record.run import Run
from samerun.record.schema import FORMAT, Event, Status
from samerun.record.stream import Stream

LARGEST_FILE = 256 * 2**20
_LARGEST_CONTENT = 2**30
_LINE = msgspec.json.Decoder(tuple[str, msgspec.Raw])
_DECODERS = {kind.__name__: msgspec.json.Decoder(kind) for kind in typing.get_args(Event)}


def record_files(folder: Path) -> list[Path]:
    """Subfolders count, so that the folders of several nodes can be put side by side."""
    return sorted(folder.rglob(f"*{SUFFIX}"))


def read_run(folder: Path) -> Run:
    if not folder.is_dir():
        raise SamerunError(f"{folder} is not a folder. A record is the folder that `samerun record -o` wrote.")
    files = [path for path in record_files(folder) if path.is_file()]
    if not files:
        raise SamerunError(
            f"{folder} holds no record (no *{SUFFIX} file). Make one with `samerun record -o DIR -- CMD`."
        )
    # Events hold no cycles, so the collector would search millions of them, again and again, in vain.
    collects = gc.isenabled()
    gc.disable()
    try:
        return Run([stream for path in files if (stream := read_stream(path))], folder)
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


def read_stream(path: Path) -> Stream | None:
    """None for a file that was cut off before its first event."""
    try:
        size = path.stat().st_size
        if size > LARGEST_FILE:
            raise SamerunError(f"{path} is {size >> 20} MB, and a record file is at most {LARGEST_FILE >> 20} MB.")
        with path.open("rb") as file:
            if not _has_title(path, file.readline(64)):
                return None
            status = _status(file)
            events = list(_events(path, file))
        return Stream(path, events, status or Status()) if events else None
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


def _events(path: Path, file: BinaryIO) -> Iterator[Event]:
    inflate = zlib.decompressobj()
    room = _LARGEST_CONTENT
    while len(head := file.read(FRAME.size)) == FRAME.size:
        length, checksum = FRAME.unpack(head)
        payload = file.read(min(length, LARGEST_FILE))
        if len(payload) < length:
            return
        if zlib.crc32(payload) != checksum:
            raise ValueError(f"the frame that ends at byte {file.tell()} fails its checksum")
        lines = inflate.decompress(payload, room)
        room -= len(lines)
        if room <= 0:
            raise SamerunError(f"{path} unpacks to over {_LARGEST_CONTENT >> 20} MB, more than a record can hold.")
        for line in lines.splitlines():
            name, fields = _LINE.decode(line)
            # A later release may add kinds of event within this format.
            if name in _DECODERS:
                yield _DECODERS[name].decode(fields)
