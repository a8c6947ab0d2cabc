"""Refuse a write that has found a way round the overlay, such as a reference to `open` that a library kept."""

import errno
import os
import sys
from typing import Any

from samerun._agent.sandbox.files import WRITING
from samerun._agent.sandbox.overlay import Overlay

# Python's audit events, with the positions of the paths that each one changes.
_EVENTS = {
    **dict.fromkeys(("open", "sqlite3.connect", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}


def install(overlay: Overlay) -> None:
    def check(event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" and not args[2] & WRITING) or _called_by_sandbox():
            return
        for path in (args[position] for position in _EVENTS[event]):
            if isinstance(path, int) or (event == "sqlite3.connect" and path in ("", ":memory:")):
                continue
            absolute = os.fsdecode(os.path.normpath(path))
            if not absolute.startswith(f"{overlay.upper}/") and not overlay.locate(path).unprotected:
                raise PermissionError(errno.EACCES, "samerun could not redirect this write, and refused it", absolute)

    def hook(event: str, args: tuple[Any, ...]) -> None:
        # Python calls this very often, even for `id`.
        if event in _EVENTS:
            check(event, args)

    sys.addaudithook(hook)


def _called_by_sandbox() -> bool:
    caller = sys._getframe(2).f_back
    return caller is not None and caller.f_globals.get("__package__") == __package__
