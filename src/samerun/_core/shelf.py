"""Bytes by name in a folder, with one growing file for each process that writes."""

import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

_HEAD = struct.Struct("<IQ")


class Shelf:
    """One that `reads_others` sees what earlier processes left. Any other sees only what this process has put."""

    def __init__(self, folder: str | Path, reads_others: bool) -> None:
        self._folder, self._is_unread = Path(folder), reads_others
        # Name -> file, offset and length.
        self._index: dict[str, tuple[int, int, int]] = {}
        self._own: dict[int, int] = {}
        self._files: list[int] = []
        # A thread may read batches ahead.
        self._one_thread = threading.Lock()

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())

    def put(self, name: str, content: bytes | memoryview) -> None:
        with self._one_thread:
            if (file := self._own.get(os.getpid())) is None:
                file = self._own[os.getpid()] = self._open(
                    self._folder / f"{os.getpid()}.shelf", os.O_RDWR | os.O_CREAT
                )
            label = name.encode()
            _write(file, _HEAD.pack(len(label), len(content)) + label)
            self._index[name] = file, os.lseek(file, 0, os.SEEK_CUR), len(content)
            _write(file, content)

    def __contains__(self, name: str) -> bool:
        return name in self._places()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._places()))

    def get(self, name: str) -> bytes | None:
        found = self._places().get(name)
        return found and os.pread(found[0], found[2], found[1])

    def read_into(self, name: str, target: memoryview) -> None:
        file, offset, _ = self._places()[name]
        done = 0
        while done < len(target):
            done += os.preadv(file, [target[done:]], offset + done)

    def _open(self, path: Path, flags: int) -> int:
        self._files.append(os.open(path, flags, 0o600))
        return self._files[-1]

    def _places(self) -> dict[str, tuple[int, int, int]]:
        with self._one_thread:
            for path in sorted(self._folder.glob("*.shelf")) if self._is_unread else ():
                self._read_index(path)
            self._is_unread = False
        return self._index

    def _read_index(self, path: Path) -> None:
        file, size, offset = self._open(path, os.O_RDONLY), path.stat().st_size, 0
        while offset + _HEAD.size <= size:
            label, length = _HEAD.unpack(os.pread(file, _HEAD.size, offset))
            start = offset + _HEAD.size + label
            if start + length <= size:
                self._index[os.pread(file, label, offset + _HEAD.size).decode()] = file, start, length
            offset = start + length


def _write(file: int, content: bytes | memoryview) -> None:
    left = memoryview(content)
    while len(left):
        left = left[os.write(file, left) :]
