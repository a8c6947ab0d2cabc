"""Fresh temporary files and folders are real, so that sockets, compilers and other programs can use them.

They are made inside the run's folder. For the script, TMPDIR stays as it is: what the user already keeps there must
stay readable, and protected.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._core.overlay import Layout, Plan


def install(layout: Layout, plan: Plan) -> None:
    folder = str(_short_path(layout))

    def choose_folder(call: Call, prefix: Any, suffix: Any, given: Any) -> Any:
        prefix, suffix, chosen, kind = call(prefix, suffix, given)
        if given is None or os.fsdecode(given) == call(None, None, None)[2]:
            chosen = os.fsencode(folder) if kind is bytes else folder
        return prefix, suffix, chosen, kind

    intercept("tempfile:_sanitize_params", Layer.SANDBOX, choose_folder)
    if (for_programs := plan.variables.get("TMPDIR")) and os.environ.get("TMPDIR") == for_programs:
        if plan.users_temporary is None:
            del os.environ["TMPDIR"]
        else:
            os.environ["TMPDIR"] = plan.users_temporary
        # Native code and children see this, and `os.environ` does not.
        os.putenv("TMPDIR", for_programs)


def make_short_path(layout: Layout) -> Path:
    """A socket's path holds about 104 bytes, of which Ray needs 70."""
    with contextlib.suppress(OSError):
        layout.short_link.symlink_to(layout.temporary)
    return _short_path(layout)


def _short_path(layout: Layout) -> Path:
    link = layout.short_link
    with contextlib.suppress(OSError):
        if link.readlink() == layout.temporary and link.lstat().st_uid == os.getuid():
            return link
    return layout.temporary
