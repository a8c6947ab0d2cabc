"""What `os.scandir` gives for a folder that has entries in both layers."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from os.path import join
from typing import Any


class Entry:
    """An `os.DirEntry`, which Python code cannot construct."""

    def __init__(self, name: Any, path: Any, absolute: str) -> None:
        self.name, self.path, self._absolute = name, path, absolute

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)  # noqa: PTH116

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class Listing(Iterator[Entry]):
    def __init__(self, given: Any, folder: str, names: Iterable[Any]) -> None:
        self._entries: Iterator[Entry] = (
            Entry(name, name if isinstance(given, int) else join(given, name), f"{folder}/{os.fsdecode(name)}")  # noqa: PTH118
            for name in names
        )

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
