"""What a run has left in its overlay folder, as samerun's own process deals with it."""

import contextlib
import json
import os
import re
import shutil
import stat
import tempfile
from itertools import chain
from pathlib import Path

from samerun._core.overlay import STAGED, Layout, stamp_of

_UNFINISHED = re.compile(r"\.(incomplete|partial|part|tmp)\b|lock$|/tmp\w+$")


def settle(overlay: Path) -> None:
    """Once its processes have ended: keep its downloads, and leave all else that it wrote as plain files in `files`."""
    layout = Layout(overlay)
    _make_accessible(layout.mounted_files)
    for path in [Path(parent, name) for parent, *names in os.walk(layout.mounted_files) for name in chain(*names)]:
        target = layout.files / path.relative_to(layout.mounted_files)
        # The rest are the kernel's marks for what was deleted. What the Python overlay took came first in the run too.
        if (path.is_symlink() or path.is_file()) and layout.holds(target) and not os.path.lexists(target):
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)
    _remove(layout.mounts)
    _remove(layout.for_programs)
    _keep_downloads(layout)


def discard(overlay: Path) -> None:
    """Keep its downloads and remove the rest, once its processes have ended."""
    if Layout(overlay).downloads.exists():
        settle(overlay)
    remove_link(overlay)
    _remove(overlay)


def remove_link(folder: Path) -> None:
    layout = Layout(folder)
    with contextlib.suppress(OSError):
        if (link := layout.short_link).readlink() == layout.temporary:
            link.unlink()


def copy(overlay: Path, other: Path) -> None:
    """Let a run in `other` start from the files as they now are for one that is paused.

    What `tempfile` made is left out, since a real restart would not find it.
    """
    source, target = Layout(overlay), Layout(other)
    target.folder.mkdir(parents=True)
    for part in (source.files, source.deleted, source.mounted_files):
        if part.exists():
            place = target.folder / part.relative_to(source.folder)
            shutil.copytree(part, place, symlinks=True, copy_function=_copy_file)
    if source.in_use.exists():
        target.in_use.touch()


def _copy_file(source: str, target: str) -> None:
    """Pipes and sockets hold nothing."""
    mode = os.lstat(source).st_mode
    if stat.S_ISREG(mode):
        shutil.copy2(source, target)
    elif stat.S_ISCHR(mode):
        # How the kernel's overlay marks a deleted file.
        os.mknod(target, stat.S_IFCHR, 0)


def _make_accessible(root: Path) -> None:
    """The script may have left folders that their owner cannot list or change."""
    for parent, names, _ in os.walk(root):
        for folder in (Path(parent, name) for name in names):
            if not (folder.is_symlink() or os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
                with contextlib.suppress(OSError):
                    folder.chmod(stat.S_IRWXU)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        _make_accessible(folder)
        shutil.rmtree(folder, ignore_errors=True)


def _keep_downloads(layout: Layout) -> None:
    """Move the downloads of a run that has ended to their real places, wherever nothing is there."""
    noted: dict[str, str | None] = {}
    for line in layout.downloads.read_bytes().splitlines() if layout.downloads.exists() else ():
        with contextlib.suppress(ValueError):
            noted.update([json.loads(line)])
    # A folder that was downloaded as a whole comes before what was later added to it.
    for path, stamp in sorted(noted.items()):
        source, target = layout.files / path.lstrip("/"), Path(path)
        is_orphan = target.suffix == ".pyc" and not target.parent.parent.exists()
        # A full or read-only cache only means that the next run downloads again.
        with contextlib.suppress(OSError):
            is_intact = layout.holds(source) and stamp in (None, stamp_of(source.lstat()))
            if is_intact and not (is_orphan or _UNFINISHED.search(path) or os.path.lexists(target)):
                _add(source, target)
    layout.downloads.unlink(missing_ok=True)


def _add(source: Path, target: Path) -> None:
    """Others may be reading the cache, so it arrives whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGED, dir=target.parent) as folder:
        staged = Path(shutil.move(source, Path(folder, target.name)))
        if not os.path.lexists(target):
            staged.rename(target)
