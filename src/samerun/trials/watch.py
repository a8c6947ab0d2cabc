"""Note which of the project's files a run depends on, and keep it to its own port.

This runs inside the user's process. Each process appends lines of JSON to one file: `[path, digest]` for
a file that it read, and `[path, null]` for one that it wrote.
"""

import contextlib
import hashlib
import importlib.util
import json
import os
import stat
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samerun.inject.intercept import Call, Layer, intercept, original

# Code and configuration are small and few. Of a data set's files, the first ones opened stand for the rest.
_LARGEST_HASHED = 1 << 20
_MOST_DATA_FILES = 200
_LIBRARIES = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_open, _stat = original(os.open), original(os.stat)


def digest(path: str) -> str:
    """What stands for a file's content. Empty if it is not a readable file."""
    try:
        status = _stat(path)
        if not stat.S_ISREG(status.st_mode):
            return ""
        if status.st_size > _LARGEST_HASHED:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        descriptor = _open(path, os.O_RDONLY)
        try:
            return hashlib.sha256(os.read(descriptor, _LARGEST_HASHED)).hexdigest()[:24]
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return ""


def install(options: Mapping[str, Any]) -> None:
    sys.addaudithook(_Watcher(options["roots"], options["ignored"], options["log"]))
    if port := options.get("port"):

        def on_own_port(call: Call, hostname: str, asked: int, *args: Any, **kwargs: Any) -> Any:
            """Scripts write one port into their source, on which two runs at once would meet."""
            launcher_listens = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            return call(hostname, port if hostname in _LOOPBACK and not launcher_listens else asked, *args, **kwargs)

        intercept("torch.distributed.rendezvous:_create_c10d_store", Layer.SANDBOX, on_own_port)


class _Watcher:
    def __init__(self, roots: list[str], ignored: list[str], log: str) -> None:
        self._roots = tuple(root.rstrip(os.sep) + os.sep for root in roots)
        own = (str(Path(__file__).parents[1]), str(Path(os.__file__).parent), "/proc", "/sys", "/dev")
        self._ignored = tuple(folder + os.sep for folder in (*ignored, *own))
        self._log = log
        self._seen: set[tuple[str, bool]] = set()
        self._data_files = 0
        self._inside = threading.local()

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename") or getattr(self._inside, "now", False):
            return
        self._inside.now = True
        try:
            with contextlib.suppress(OSError, TypeError, ValueError):
                if event == "os.rename":
                    self._note(arguments[1], written=True)
                else:
                    self._note(arguments[0], written=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))
        finally:
            self._inside.now = False

    def _note(self, name: Any, written: bool) -> None:
        path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100
        if "__pycache__" in path:
            if written:
                return
            path = importlib.util.source_from_cache(path)
        is_code = path.endswith(".py")
        # The user's own package may be installed from anywhere, as an editable one is.
        if not (is_code or path.startswith(self._roots)) or path.startswith(self._ignored):
            return
        if (path, written) in self._seen or any(part in path for part in _LIBRARIES):
            return
        if not (is_code or written) and self._data_files >= _MOST_DATA_FILES:
            return
        self._seen.add((path, written))
        content = None if written else digest(path)
        if content == "":
            return
        self._data_files += not (is_code or written)
        descriptor = _open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            os.write(descriptor, json.dumps([path, content]).encode() + b"\n")
        finally:
            os.close(descriptor)


def read_inputs(log: Path) -> dict[str, str]:
    """The files that a run's processes read and none of them wrote, with their digests."""
    inputs, written = {}, set()
    for line in log.read_text().splitlines() if log.exists() else []:
        with contextlib.suppress(ValueError):
            path, content = json.loads(line)
            if content is None:
                written.add(path)
            else:
                inputs[path] = content
    return {path: content for path, content in inputs.items() if path not in written}
