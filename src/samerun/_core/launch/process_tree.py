"""Find a process's descendants with the standard library alone, which is all that a supervisor has."""

import contextlib
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path


def descendants(roots: Iterable[int]) -> list[int]:
    """Parents come before their children."""
    children_of = _children_finder()
    found = [child for root in roots for child in children_of(root)]
    for pid in found:
        found.extend(children_of(pid))
    return found


def _children_finder() -> Callable[[int], list[int]]:
    if Path(f"/proc/self/task/{os.getpid()}/children").exists():
        return _listed_children
    table = defaultdict(list)
    for pid, parent in _all_processes():
        table[parent].append(pid)
    return lambda pid: table.pop(pid, [])


def _listed_children(pid: int) -> list[int]:
    children: list[int] = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return children


def _all_processes() -> Iterator[tuple[int, int]]:
    if Path("/proc/self/stat").exists():
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError, IndexError):
                yield int(folder.name), int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
        return
    with subprocess.Popen(["/bin/ps", "-A", "-o", "pid=", "-o", "ppid="], stdout=subprocess.PIPE) as ps:
        rows = [line.split() for line in ps.communicate()[0].splitlines()]
    yield from ((int(pid), int(parent)) for pid, parent in rows if int(pid) != ps.pid)
