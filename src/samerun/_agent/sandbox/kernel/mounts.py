"""Reads the machine's mounts, and arranges a new namespace's: overlays where they can go, and the rest read-only."""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from samerun._agent.sandbox.kernel import libc
from samerun._core.overlay import Layout

_LOCAL = ("bcachefs", "btrfs", "ecryptfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")
# Lustre, GPFS and most FUSE file systems are not known to work below an overlay.
_REMOTE = ("nfs", "nfs4")
# Nobody's results are here, unless a wanted folder says otherwise.
_SYSTEM = ("/boot", "/dev", "/etc", "/nix", "/proc", "/run", "/snap", "/sys", "/usr", "/var")
# A machine with hundreds of mounts must not pay for each in every run.
_MOST_OVERLAYS = 48

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE, _SLAVE = 1, 32, 4096, 16384, 1 << 18, 1 << 19
# A user namespace may not drop these from a mount.
_KEPT_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8, "nosymfollow": 256}
_UNREACHABLE = (errno.EACCES, errno.ENOENT, errno.ENOTCONN, errno.ENOTDIR, errno.ESTALE)


class Mount(NamedTuple):
    point: Path
    options: frozenset[str]
    kind: str


def mounts() -> dict[Path, Mount]:
    """The topmost at each point."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        own, _, shared = line.partition(b" - ")
        point, options = own.split(b" ")[4:6]
        path = Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), point)))
        found[path] = Mount(path, frozenset(options.decode().split(",")), shared.split()[0].decode())
    return found


def has_automounts(table: dict[Path, Mount]) -> bool:
    """Whether folders with people's files are mounted only when they are first used."""
    return any(
        mount.kind == "autofs" and not is_within(point, ("/boot", "/efi", "/proc")) for point, mount in table.items()
    )


def sockets() -> set[Path]:
    """Those that something listens on."""
    rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    return {Path(os.fsdecode(row[7])) for row in rows if len(row) == 8 and row[7].startswith(b"/")}


def is_within(path: Path, folders: Iterable[str | Path]) -> bool:
    return any(f"{path}/".startswith(f"{str(folder).rstrip('/')}/") for folder in folders)


def overlay_roots(table: dict[Path, Mount], wanted: Sequence[Path], direct: Sequence[Path]) -> list[Path]:
    """The largest folders with no mount below them, which an overlay would hide. First those around `wanted`."""
    above_mounts = {Path("/"), *(parent for point in table for parent in point.parents)}
    local = [point for point, mount in table.items() if mount.kind in _LOCAL]
    others = [path for path in (*sorted(Path("/").iterdir()), *local) if not is_within(path, _SYSTEM)]
    roots: list[Path] = []
    for path in (*wanted, *others):
        mount = next(table[folder] for folder in (path, *path.parents) if folder in table)
        if path in above_mounts or "ro" in mount.options or is_within(path, roots):
            continue
        if mount.kind in _LOCAL:
            # Inside a folder that is written directly, only the wanted one is covered.
            around = [folder for folder in path.parents if folder not in above_mounts and not is_within(folder, direct)]
            root = around[-1] if around else path
        elif mount.kind in _REMOTE and path in wanted:
            root = path
        else:
            continue
        if os.access(root, os.R_OK | os.X_OK) and root.is_dir() and not root.is_symlink() and root not in direct:
            roots = [*(other for other in roots if not other.is_relative_to(root)), root]
    return roots[:_MOST_OVERLAYS]


def arrange(
    layout: Layout, wanted: Sequence[Path], direct: Sequence[Path], templates: Mapping[Path, Path]
) -> list[Path]:
    """Returns the folders that got an overlay. `wanted` are those that the script most likely writes in."""
    before = mounts()
    # First, so that no mount reaches the machine. Automounted folders need the machine's to come in.
    _mount(None, "/", None, _RECURSIVE | (_SLAVE if has_automounts(before) else _PRIVATE))
    roots = overlay_roots(before, wanted, direct) if _can_hold_overlays(layout) else []
    # A socket cannot be reached through an overlay.
    kept_sockets = _opened(path for path in sockets() if is_within(path, roots) and not is_within(path, direct))
    own = _opened(direct)
    layers = {root: _prepared(layout, root, wanted, templates) for root in roots}
    mounted = [root for root in roots if _lay_over(root, *layers[root])]
    for path, descriptor in kept_sockets.items():
        # Its server, or an earlier process of the run, may have removed it.
        with contextlib.suppress(OSError):
            _mount(f"/proc/self/fd/{descriptor}", path, None, _BIND)
    writable: list[Path] = []
    for path, descriptor in sorted(own.items()):
        # As a mount of its own, it shows through an overlay, and stays writable inside a read-only mount.
        around = max((folder for folder in (*mounted, *writable) if path.is_relative_to(folder)), default=None)
        if path not in before and around not in writable:
            _mount(f"/proc/self/fd/{descriptor}", path, None, _BIND | _RECURSIVE)
        writable.append(path)
    for mount in before.values():
        if mount.kind != "autofs" and "ro" not in mount.options and not is_within(mount.point, [*mounted, *own]):
            _make_read_only(mount)
    layout.inside.parent.mkdir(exist_ok=True)
    _mount("samerun", layout.inside.parent, "tmpfs", 0, "size=4k")
    layout.inside.touch()
    return mounted


def _mount(source: str | None, target: Path | str, kind: str | None, flags: int, options: str | None = None) -> None:
    libc.call("mount", source, str(target), kind, flags, options)


def _opened(paths: Iterable[Path]) -> dict[Path, int]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if path.is_dir() or path.is_socket():
                found[path] = os.open(path, os.O_PATH)
    return found


def _can_hold_overlays(layout: Layout) -> bool:
    """Without extended attributes an overlay does mount, but fails when a folder is removed and made again."""
    try:
        os.setxattr(layout.mounts, "user.samerun", b"")
    except OSError:
        return False
    return True


def _prepared(layout: Layout, root: Path, wanted: Sequence[Path], templates: Mapping[Path, Path]) -> list[int]:
    """The overlay's three folders, opened: mount options cannot hold every path, and another overlay may cover them."""
    upper = layout.mounted_files / root.relative_to("/")
    if not upper.exists():
        upper.parent.mkdir(parents=True, exist_ok=True)
        # The kernel cannot copy a folder of another user or group into the overlay, such as /home above a project.
        for folder in (root, *wanted, *(path.parent for path in templates)):
            for step in (*reversed(folder.parents), folder):
                if step.is_relative_to(root):
                    _copy_folder(step, upper / step.relative_to(root))
        for path, copy in templates.items():
            if path.is_relative_to(root) and path.is_file():
                shutil.copyfile(copy, upper / path.relative_to(root))
                shutil.copymode(path, upper / path.relative_to(root))
    return [os.open(folder, os.O_PATH) for folder in (root, upper, tempfile.mkdtemp(dir=layout.mount_work))]


def _copy_folder(folder: Path, copy: Path) -> None:
    with contextlib.suppress(FileExistsError, FileNotFoundError, NotADirectoryError, PermissionError):
        mode = stat.S_IMODE(folder.stat().st_mode)
        copy.mkdir()
        copy.chmod(mode | stat.S_IRWXU)


def _lay_over(root: Path, lower: int, upper: int, work: int) -> bool:
    layers = {"lowerdir": lower, "upperdir": upper, "workdir": work}
    # Unless it is volatile, an overlay syncs the whole disk when it goes.
    options = ",".join([*(f"{name}=/proc/self/fd/{number}" for name, number in layers.items()), "userxattr,volatile"])
    try:
        _mount("samerun", root, "overlay", 0, options)
    except OSError:
        return False
    finally:
        # The kernel leaves a folder there that its owner could not remove.
        with contextlib.suppress(OSError):
            Path(f"/proc/self/fd/{work}/work").chmod(stat.S_IRWXU)
    return True


def _make_read_only(mount: Mount) -> None:
    kept = sum(flag for name, flag in _KEPT_FLAGS.items() if name in mount.options)
    try:
        _mount(None, mount.point, None, _REMOUNT | _BIND | _READ_ONLY | kept)
    except OSError as error:
        # What cannot be reached cannot be written either. A mount that another one covers is no mount point.
        covered = error.errno == errno.EINVAL and not os.path.ismount(mount.point)
        if not covered and error.errno not in _UNREACHABLE:
            raise
