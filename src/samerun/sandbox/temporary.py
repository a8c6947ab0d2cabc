"""Fresh temporary files and folders are real, so that sockets, compilers and other programs can use them.

They are made inside the run's folder. TMPDIR stays as it is: what the user already keeps there must stay readable,
and protected.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

from samerun.inject.intercept import Call, Layer, intercept, original
from samerun.sandbox import real

# A socket's path holds about 104 bytes, of which multiprocessing needs 32.
_LONGEST = 64


def install(folder: Path) -> None:
    def choose_folder(call: Call, prefix: Any, suffix: Any, given: Any) -> Any:
        prefix, suffix, chosen, kind = call(prefix, suffix, given)
        if given is None or os.fsdecode(given) == call(None, None, None)[2]:
            chosen = os.fsencode(_short_path(folder)) if kind is bytes else _short_path(folder)
        return prefix, suffix, chosen, kind

    intercept("tempfile:_sanitize_params", Layer.SANDBOX, choose_folder)


def remove_link(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if real.readlink(_link(folder)) == f"{folder}/tmp":
            real.unlink(_link(folder))


def _short_path(folder: Path) -> str:
    path = f"{folder}/tmp"
    real.make_folders(path)
    if len(os.fsencode(path)) <= _LONGEST:
        return path
    link = _link(folder)
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            original(os.symlink)(path, link)
        if real.readlink(link) == path and original(os.lstat)(link).st_uid == os.getuid():
            return link
    return path


def _link(folder: Path) -> str:
    return f"/tmp/samerun-{hashlib.blake2s(os.fsencode(folder), digest_size=6).hexdigest()}"
