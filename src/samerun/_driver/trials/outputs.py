"""The files that a run wrote, wherever it meant to put them."""

import fnmatch
import glob
import os
from collections.abc import Iterator
from pathlib import Path

from samerun._driver.launch import overlays
from samerun._driver.trials.store import RunFolder

_LINE_BASED = (".csv", ".tsv", ".jsonl", ".ndjson", ".log", ".txt")
_LARGEST_COMPARED = 50_000_000

# By name: when a file was last changed, and what it held.
Snapshot = dict[str, tuple[int, bytes]]


def written_files(folder: RunFolder, pattern: str | None = None) -> dict[str, Path]:
    """By the names that the script gave them. `pattern` is a glob for a name, or for its end."""
    found = {f"{{out}}/{name}": path for name, path in _walk(folder.out)}
    for root in (folder.redirected, folder.appended, folder.collected):
        found.update({_named(Path(os.sep, name)): path for name, path in _walk(root)})
    if pattern is None:
        return found
    pattern = _named(Path(pattern)) if Path(pattern).is_absolute() else os.path.normpath(pattern)
    in_full = [name for name in found if name == pattern or _matches(name, pattern)]
    beyond_cwd = [name for name in found if _matches(name, os.path.abspath(pattern))]  # noqa: PTH100
    return {name: found[name] for name in in_full or beyond_cwd or [n for n in found if _matches(n, f"*/{pattern}")]}


def snapshot(pattern: str | None, cwd: Path, store: Path) -> Snapshot:
    """The files that match `pattern` outside the store. A run without an overlay writes there."""
    names = glob.glob(pattern, root_dir=cwd, recursive=True) if pattern else []  # noqa: PTH207
    paths = [(cwd / name).resolve() for name in names]
    return {
        str(path): (path.stat().st_mtime_ns, path.read_bytes())
        for path in paths
        if path.is_file() and not path.is_relative_to(store) and path.stat().st_size < _LARGEST_COMPARED
    }


def collect(folder: RunFolder, before: Snapshot, after: Snapshot) -> None:
    """Gather what a run that has ended wrote. What changed between the snapshots, the next run would overwrite."""
    overlays.settle(folder.overlay)
    for name, (stamp, content) in after.items():
        if before.get(name) != (stamp, content):
            old = before[name][1] if name in before else b""
            _write(folder.collected / name.lstrip(os.sep), _added(name, old, content) or content)


def separate_appended(folder: RunFolder) -> None:
    """A log that the run appended to also holds earlier runs, which must not count towards its best or its curve."""
    for name, path in _walk(folder.redirected):
        original = Path(os.sep, name)
        if name.lower().endswith(_LINE_BASED) and original.is_file() and path.stat().st_size < _LARGEST_COMPARED:
            is_shorter = original.stat().st_size < path.stat().st_size
            if is_shorter and (added := _added(name, original.read_bytes(), path.read_bytes())):
                _write(folder.appended / name, added)


def _added(name: str, old: bytes, new: bytes) -> bytes:
    if not (old.endswith(b"\n") and new.startswith(old) and len(new) > len(old)):
        return b""
    header = old[: old.index(b"\n") + 1] if name.lower().endswith((".csv", ".tsv")) else b""
    return header + new[len(old) :]


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _named(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))


def _walk(root: Path) -> Iterator[tuple[str, Path]]:
    for parent, _, names in os.walk(root):
        for name in names:
            if (path := Path(parent, name)).is_file():
                yield str(path.relative_to(root)), path
