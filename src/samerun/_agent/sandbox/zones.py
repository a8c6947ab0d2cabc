"""Who takes a write at a path."""

import enum
import os
import sysconfig
from pathlib import Path

from samerun._core.overlay import Plan

# What a namespace shows as the owner or group of a file whose own has no number there.
_UNMAPPED = 65534


class Zone(enum.Enum):
    REDIRECTED = enum.auto()
    # The kernel's overlay takes it, so Python may leave the path alone.
    MOUNTED = enum.auto()
    DIRECT = enum.auto()


def zones_of(plan: Plan) -> dict[str, Zone]:
    """By real path. The innermost one around a path decides."""
    kept = [path for path in (plan.project, *plan.in_memory) if not any(map(Path(path).is_relative_to, plan.mounted))]
    return {
        **dict.fromkeys(plan.direct, Zone.DIRECT),
        **dict.fromkeys(kept, Zone.REDIRECTED),
        **dict.fromkeys(plan.mounted, Zone.MOUNTED),
    }


def is_foreign(status: os.stat_result) -> bool:
    """The kernel refuses to copy such a file or folder into its overlay, so the Python overlay takes it."""
    return _UNMAPPED in (status.st_uid, status.st_gid)


def library_folders() -> set[str]:
    return {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
