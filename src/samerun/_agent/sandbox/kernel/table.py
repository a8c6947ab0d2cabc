"""What is mounted on this machine, and which folders an overlay can therefore be laid over."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_LOCAL = ("bcachefs", "btrfs", "ecryptfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")
# Lustre, GPFS and most FUSE file systems are not known to work below an overlay.
_REMOTE = ("nfs", "nfs4")
# Nobody's results are here, unless a wanted folder says otherwise.
_SYSTEM = ("/boot", "/dev", "/etc", "/nix", "/proc", "/run", "/snap", "/sys", "/usr", "/var")
# A machine with hundreds of mounts must not pay for each in every run.
_MOST_OVERLAYS = 48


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
