"""The log of what a trial's run depends on.

Each process appends lines of JSON to two files. The log has `[path, digest]` for a file that it read, and `[path,
null]` for one that it wrote. The notes have `[path, kind]`, where the kind is "library", "folder" (many of its files
were read), "listed", "absent" or "used" (read, and perhaps the run's own).
"""

import contextlib
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LARGEST_HASHED = 1 << 20
# What describes the machine, the commit or every installed package, and credentials, which are renewed as runs go on.
_INCIDENTAL = re.compile(
    r"^/(?:proc/|sys/|etc/[^/]*$|(?:var/)?run/secrets/)|\.(?:git|dist-info|egg-info|aws|azure|ssh|kube)/"
    r"|/\.config/(?:gcloud|wandb)/|/(?:\.netrc|token|stored_tokens)$"
)
# This module is imported before the sandbox is installed, so these see the real files.
_open, _stat = os.open, os.stat


def digest(path: str) -> str:
    """What stands for a file's content. Empty if it is not a readable file."""
    try:
        status = _stat(path)
        if not stat.S_ISREG(status.st_mode):
            return ""
        if status.st_size > _LARGEST_HASHED:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        descriptor = _open(path, os.O_RDONLY)
        try:
            return hashlib.sha256(os.read(descriptor, _LARGEST_HASHED)).hexdigest()[:24]
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return ""


def changed_since(path: str, moment: int) -> bool:
    try:
        return bool(moment <= _stat(path).st_ctime_ns <= time.time_ns())
    except (OSError, ValueError):
        return False


def is_incidental(path: str) -> bool:
    return bool(_INCIDENTAL.search(path))


def read_lines(file: Path) -> Iterator[tuple[str, Any]]:
    for line in file.read_text().splitlines() if file.exists() else []:
        with contextlib.suppress(ValueError):
            path, said = json.loads(line)
            yield path, said


def read_inputs(log: Path) -> dict[str, str]:
    """The files that a run's processes read and none of them wrote, with their digests."""
    lines = list(read_lines(log))
    written = {path for path, content in lines if content is None}
    return {path: content for path, content in lines if path not in written}
