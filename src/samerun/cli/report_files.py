"""The files that --json and --html name: an earlier report goes before the run, and no other file is harmed."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from samerun._core.errors import SamerunError

_FLAGS = ("--json", "--html")
_HEAD_BYTES = 1 << 22
# A report has all the marks of one kind, even after a tool has sorted or squeezed its keys.
_MARKS = (
    (rb'\A\s*\{\s*"', rb'"format":\s*\d', rb'"version":\s*"', rb'"verdict":\s*"'),
    (rb"\A<!doctype html>", rb"<title>samerun: \w+</title>"),
)


def discard_earlier(words: Sequence[str]) -> None:
    """Takes samerun's arguments unparsed, since a mistake among them is one of the ways to reach no verdict."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    named = [(flag in _FLAGS, os.path.realpath(word)) for flag, word in zip(["", *words], words, strict=False)]
    inputs = {name for is_output, name in named if not is_output}
    for word, (is_output, name) in zip(words, named, strict=True):
        # `require_replaceable` reports what fails here.
        with contextlib.suppress(OSError):
            if is_output and name not in inputs and not _is_stream(Path(word)) and _is_report(Path(name)):
                _discard(Path(name))


def require_replaceable(flag: str, path: Path) -> None:
    require_writable(flag, path)
    if not _is_stream(path) and path.exists() and path.stat().st_size and not _is_report(path):
        raise SamerunError(f"{flag}: {path} exists, and is not a report of samerun's. Name another file, or delete it.")


def require_writable(flag: str, path: Path) -> None:
    """Fail unless `path` can be written. What it holds now is left as it is."""
    try:
        # Opening and closing a pipe would end its reader.
        if _is_stream(path):
            return
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except FileNotFoundError:
        raise SamerunError(f"{flag}: cannot write {path}: there is no folder {path.parent}.") from None
    except OSError as error:
        raise SamerunError(f"{flag}: cannot write {path}: {error.strerror}.") from None


def write_report(path: Path, text: str) -> None:
    is_stream = _is_stream(path)
    try:
        with path.open("a" if is_stream else "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as error:
        if not is_stream:
            with contextlib.suppress(OSError):
                _discard(path.resolve())
        raise SamerunError(f"cannot write {path}: {error.strerror}.") from None


def _is_stream(path: Path) -> bool:
    """/dev/stdout counts even where it leads to a file, which is then someone's log."""
    is_descriptor = re.fullmatch(r"/dev/std\w+|/(dev|proc/\w+)/fd/\d+", str(path))
    return bool(is_descriptor) or (path.exists() and not path.is_file() and not path.is_dir())


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return any(all(re.search(mark, head) for mark in marks) for marks in _MARKS)


def _discard(path: Path) -> None:
    try:
        path.unlink()
    except OSError:
        # A file that is mounted into a container, or lies in a read-only folder, can only be emptied.
        os.truncate(path, 0)
