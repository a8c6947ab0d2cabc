"""Where no kernel stands behind the overlay, refuse the native code that could write past it."""

import builtins
import errno
import functools
import mmap
import os
import re
import struct
import sys
from collections.abc import Collection
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NoReturn

from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.sandbox.overlay import Overlay
from samerun._agent.sandbox.references import redirect_class
from samerun._agent.sandbox.trust import refusal
from samerun._agent.user_code import is_standard_library, is_users

# These write through Python, through `native`'s redirections, or through the calls that are refused below.
_KNOWN = {
    *("PIL", "cv2", "deepspeed", "h5py", "matplotlib", "numpy", "pandas", "psutil", "pyarrow", "ray", "safetensors"),
    *("scipy", "sklearn", "tiktoken", "tokenizers", "torch", "torch_xla", "torchvision", "triton", "wandb", "yaml"),
}
_REFUSED_CALLS = (
    *("cv2:VideoWriter", "cv2:imwritemulti", "dbm.gnu:open", "dbm.ndbm:open", "pyarrow.dataset:write_dataset"),
    *("torchvision.io.image:write_file", "torchvision.io.video:write_video"),
)
# Of PyArrow's file system, each with the number of paths that it takes.
_CHANGING_METHODS = {
    **dict.fromkeys(("create_dir", "delete_dir", "delete_dir_contents", "delete_file"), 1),
    **dict.fromkeys(("open_append_stream", "open_output_stream"), 1),
    **dict.fromkeys(("copy_file", "move"), 2),
}
# The C and C++ functions by which a binary changes a file.
_CHANGING = re.compile(
    rb"(__)?(f?open|freopen|creat|unlink|remove|rename|rmdir|truncate|system|popen)(at)?(64)?_?2?|.*(filebuf|fstream).*"
)
_DYNAMIC_SYMBOLS = 11
_ATTACH = 24


def install(overlay: Overlay, trusted: Collection[str]) -> None:
    plain_import = builtins.__import__

    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        module = plain_import(name, globals, locals, fromlist, level)
        package = name.partition(".")[0]
        if not level and package not in _KNOWN and package not in trusted and _is_asked_by_user() and _writes(package):
            raise PermissionError(errno.EACCES, refusal("the library", package))
        return module

    builtins.__import__ = importing
    for target in _REFUSED_CALLS:
        if (name := target.replace(":", ".")) not in trusted:
            intercept(target, Layer.SANDBOX, functools.partial(_refuse, name))
    if "sqlite3" not in trusted:
        intercept("sqlite3.dbapi2:connect", Layer.SANDBOX, functools.partial(_connect, overlay))
    if "pyarrow.fs" not in trusted:
        when_imported("pyarrow.fs", functools.partial(_guard_file_system, overlay))


def _is_asked_by_user() -> bool:
    """A library's own native helpers are not handed the user's paths."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith("samerun."):
        frame = frame.f_back
    return frame is not None and is_users(frame)


@functools.cache
def _writes(package: str) -> bool:
    """Whether it comes with a binary that can change files."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is None or is_standard_library(file):
        return False
    path = Path(file)
    if path.stem != "__init__":
        return path.suffix == ".so" and _can_change_files(path)
    # Wheels keep further binaries beside the package, in folders such as pyzmq.libs and _polars_runtime.
    beside = [*path.parents[1].glob(f"*{package}*.libs"), *path.parents[1].glob(f"_{package}*")]
    binaries = [one for folder in (path.parent, *beside) for one in (folder, *folder.rglob("*.so*"))]
    return any(_can_change_files(binary) for binary in binaries if ".so" in binary.suffixes and binary.is_file())


def _can_change_files(binary: Path) -> bool:
    try:
        return any(map(_CHANGING.fullmatch, _imported_symbols(binary)))
    except (OSError, ValueError, struct.error):
        return True


def _imported_symbols(binary: Path) -> list[bytes]:
    with binary.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:6] != b"\x7fELF\x02\x01":
            raise ValueError("not a 64-bit, little-endian ELF file")
        table, size, count = struct.unpack_from("<Q10xHH", data, 40)
        # Each section's kind, start, length, and the section that holds its names.
        sections = [struct.unpack_from("<4xI16xQQI", data, table + index * size) for index in range(count)]
        [(start, length, names)] = [section[1:] for section in sections if section[0] == _DYNAMIC_SYMBOLS]
        symbols = struct.iter_unpack("<I2xH16x", data[start : start + length])
        places = [sections[names][1] + name for name, defined_in in symbols if not defined_in]
        return [data[place : data.find(b"\0", place)] for place in places]


def _refuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise PermissionError(errno.EACCES, refusal("the call of", name))


def _is_runs_own(overlay: Overlay, path: str) -> bool:
    return path.startswith(f"{overlay.upper}/") or overlay.locate(path).unprotected


def _connect(overlay: Overlay, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    def is_denied(action: int, file: str | None, *_: object) -> bool:
        """ATTACH and VACUUM INTO name their file inside the SQL. It is None where an expression gives it."""
        if action != _ATTACH or file in ("", ":memory:"):
            return False
        return file is None or file.startswith("file:") or not _is_runs_own(overlay, file)

    connection = call(*args, **kwargs)
    connection.set_authorizer(is_denied)
    return connection


def _guard_file_system(overlay: Overlay, module: ModuleType) -> None:
    native = module.LocalFileSystem

    def checked(self: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        paths = args[: _CHANGING_METHODS[method]]
        if len(paths) < _CHANGING_METHODS[method] or not all(_is_runs_own(overlay, os.fspath(path)) for path in paths):
            _refuse("pyarrow.fs")
        return getattr(native, method)(self, *args, **kwargs)

    methods = {name: functools.partialmethod(checked, name) for name in _CHANGING_METHODS}
    guarded = type(native.__name__, (native,), methods)
    redirect_class(module, "LocalFileSystem", lambda call, *args, **kwargs: guarded(*args, **kwargs))
