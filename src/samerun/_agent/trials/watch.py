"""Note which files and libraries a run depends on, and keep it to its own port."""

import collections
import contextlib
import importlib.util
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from samerun._agent import distributions
from samerun._agent.hooks.intercept import Call, Layer, intercept, original
from samerun._core.input_log import changed_since, digest, is_incidental, read_lines
from samerun._core.jobs import InputLog

LIBRARY_FOLDERS = ("site-packages", "dist-packages")

# Code and configuration are small and few. A data set's files are noted by their folders, so that the log stays short.
_MOST_DATA_FILES, _THEN_OF_EACH_FOLDER = 500, 2
_EVENTS = frozenset({"open", "os.rename", "os.listdir", "os.scandir", "import", "ctypes.dlopen", "sqlite3.connect"})
_IN_LIBRARY = tuple(f"/{name}/" for name in LIBRARY_FOLDERS)
# These list every folder from which modules could come.
_IMPORT_MACHINERY = ("importlib", "pkgutil", "pkg_resources")
_OWN = f"{Path(__file__).parents[2]}/"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_open = original(os.open)


def install(job: InputLog) -> None:
    watcher = _Watcher(job)
    # A warm interpreter has imported its libraries already.
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError, KeyError):
            watcher("open", (object.__getattribute__(module, "__dict__")["__file__"], None, os.O_RDONLY))
    watcher.note(os.path.realpath(sys.executable), "library")
    sys.addaudithook(watcher)
    if port := job.port:

        def on_own_port(call: Call, hostname: str, asked: int, *args: Any, **kwargs: Any) -> Any:
            """Scripts write one port into their source, on which two runs at once would meet."""
            launcher_listens = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            return call(hostname, port if hostname in _LOOPBACK and not launcher_listens else asked, *args, **kwargs)

        intercept("torch.distributed.rendezvous:_create_c10d_store", Layer.SANDBOX, on_own_port)


class _Watcher:
    def __init__(self, job: InputLog) -> None:
        self._log, self._notes, self._started = job.log, job.notes, job.started
        self._ignored = (_OWN, *(f"{folder}/" for folder in job.ignored))
        self._standard = f"{Path(os.__file__).parent}/"
        self._seen: set[tuple[str, str | bool]] = set()
        self._data_files: collections.Counter[str] = collections.Counter()
        self._count = 0
        self._caught_up_in = 0
        self._inside = threading.local()

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or getattr(self._inside, "now", False):
            return
        self._inside.now = True
        try:
            with contextlib.suppress(OSError, TypeError, ValueError):
                name = arguments[1] if event in ("os.rename", "import") else arguments[0]
                if event in ("os.listdir", "os.scandir"):
                    self._note_listing("." if name is None else name)
                elif event == "sqlite3.connect":
                    self.note(os.path.abspath(os.fsdecode(name)), "used")  # noqa: PTH100
                else:
                    opens_to_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
                    self._note_file(name, written=event == "os.rename" or bool(opens_to_write))
        finally:
            self._inside.now = False

    def note(self, path: str, kind: str) -> None:
        if (path, kind) not in self._seen:
            self._seen.add((path, kind))
            _append(self._notes, [path, kind])

    def _is_ignored(self, path: str) -> bool:
        return path.startswith(self._ignored) or is_incidental(path)

    def _note_listing(self, name: Any) -> None:
        folder = os.path.abspath(os.fsdecode(name)).rstrip("/") + "/"  # noqa: PTH100
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_OWN):
            if frame.f_globals is vars(distributions):
                return
            frame = frame.f_back
        is_import = any(part in frame.f_code.co_filename for part in _IMPORT_MACHINERY)
        is_installed = folder.startswith(self._standard) or any(part in folder for part in _IN_LIBRARY)
        if not (is_import or is_installed or self._is_ignored(folder)):
            self.note(folder, "listed")

    def _note_file(self, name: Any, written: bool) -> None:
        path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100
        if "__pycache__" in path:
            if written:
                return
            path = importlib.util.source_from_cache(path)
        if (path, written) in self._seen or self._is_ignored(path):
            return
        folder = path.rpartition("/")[0] + "/"
        if any(part in path for part in _IN_LIBRARY):
            if not written:
                self.note(path if folder.endswith(_IN_LIBRARY) else folder, "library")
        elif not path.startswith(self._standard) and (written or path.endswith(".py") or self._has_room(path, folder)):
            self._seen.add((path, written))
            if not written and not path.endswith(".py") and changed_since(path, self._started):
                self.note(path, "used")
            elif (content := None if written else digest(path)) == "":
                self.note(path, "absent")
            else:
                _append(self._log, [path, content])

    def _has_room(self, path: str, folder: str) -> bool:
        if self._caught_up_in != os.getpid():
            # Loaders start new workers in each epoch, which need not note all that again.
            self._caught_up_in = os.getpid()
            for noted, kind in read_lines(Path(self._notes)):
                self._seen.add((noted, kind))
            read = {noted for noted, content in read_lines(Path(self._log)) if content and not noted.endswith(".py")}
            self._seen.update((noted, False) for noted in read)
            self._count = max(self._count, len(read))
        if (path, False) in self._seen or (folder, "folder") in self._seen:
            return False
        self._count += 1
        self._data_files[folder] += self._count > _MOST_DATA_FILES
        if self._data_files[folder] > _THEN_OF_EACH_FOLDER:
            self.note(folder, "folder")
        return self._data_files[folder] <= _THEN_OF_EACH_FOLDER


def _append(file: str, line: list[str | None]) -> None:
    descriptor = _open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, json.dumps(line).encode() + b"\n")
    finally:
        os.close(descriptor)
