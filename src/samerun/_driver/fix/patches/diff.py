"""A change to a file as a patch for `git apply` or `patch -p1`."""

import difflib
import io
import os
import re
from pathlib import Path

_NEEDS_QUOTES = re.compile(rb'[\x00-\x1f"\\\x7f]')


def unified(name: Path, before: bytes, after: bytes) -> bytes:
    """It has no `diff --git` line, with which git would skip the file when run from a folder below the top."""
    # Git ends a line at a line feed alone.
    old, new = (io.BytesIO(content).readlines() for content in (before, after))
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, _header("a", name), _header("b", name))
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _header(side: str, name: Path) -> bytes:
    path = os.fsencode(f"{side}/{name.as_posix()}")
    if _NEEDS_QUOTES.search(path):
        return b'"' + _NEEDS_QUOTES.sub(lambda match: b"\\%03o" % match[0][0], path) + b'"'
    return path + b"\t" * (b" " in path)
