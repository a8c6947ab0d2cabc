"""How much memory a check's processes can have."""

import contextlib
from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")


def machine_memory() -> int:
    """In bytes, with swap, and whatever else runs now. A container may have less than its host."""
    limits = [psutil.virtual_memory().total]
    for file in (_GROUPS / "memory.max", _GROUPS / "memory" / "memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits) + psutil.swap_memory().total
