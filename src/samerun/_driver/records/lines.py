"""The JSON lines in a record file's frames, unpacked a little at a time and within the format's limits."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from samerun._core.errors import SamerunError
from samerun._core.record.layout import FRAME, LARGEST_CONTENT, LARGEST_FILE, LONGEST_LINE, MOST_EVENTS

_PIECE = 2**20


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
