"""macOS's sandbox, the one behind `sandbox-exec`, refuses writes outside some folders. This has not been tested."""

import contextlib
import ctypes
import errno
import json
import os
from collections.abc import Iterable

# Where Metal keeps its compiled shaders.
_USER_CACHE_FOLDER = 65538


def restrict(writable: Iterable[str]) -> None:
    folders = list(writable)
    with contextlib.suppress(OSError, ValueError):
        folders += [os.path.realpath(cache) for cache in [os.confstr(_USER_CACHE_FOLDER)] if cache]
    allowed = " ".join(f"(subpath {json.dumps(folder, ensure_ascii=False)})" for folder in folders)
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed} (vnode-type SOCKET))"
    reason = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(os.fsencode(profile), ctypes.c_uint64(0), ctypes.byref(reason)):
        raise OSError(errno.EPERM, f"sandbox_init: {os.fsdecode(reason.value or b'')}")
