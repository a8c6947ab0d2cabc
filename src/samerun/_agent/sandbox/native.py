"""Libraries that open files in native code: they are handed the real path in place of the script's."""

import enum
import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept, together
from samerun._agent.sandbox import real
from samerun._agent.sandbox.overlay import Overlay
from samerun._agent.sandbox.references import redirect_class


class Use(enum.Enum):
    READ = enum.auto()
    REPLACE = enum.auto()
    UPDATE = enum.auto()
    FILL_FOLDER = enum.auto()


class Argument(NamedTuple):
    """A function's path argument. `use` may be a function of the argument after it, named `next_name`."""

    position: int
    name: str
    use: Use | Callable[[Any], Use]
    next_name: str = ""


def _by_mode(mode: Any) -> Use:
    return Use.READ if mode in (None, "r", "rb") else Use.REPLACE if mode in ("w", "wb") else Use.UPDATE


def _by_sharing(shared: Any) -> Use:
    return Use.UPDATE if shared else Use.READ


_WORKING_FOLDER = Argument(10, "cwd", Use.READ)
_TARGETS = {
    "torch": {
        "_C.PyTorchFileWriter.__init__": Argument(1, "file_name", Use.REPLACE),
        "_C.PyTorchFileReader.__init__": Argument(1, "file_name", Use.READ),
        "UntypedStorage.from_file": Argument(0, "filename", _by_sharing, "shared"),
        "from_file": Argument(0, "filename", _by_sharing, "shared"),
        "_C.ScriptModule.save": Argument(1, "filename", Use.REPLACE),
        "_C.ScriptModule._save_for_mobile": Argument(1, "filename", Use.REPLACE),
        "_C.ScriptFunction.save": Argument(1, "filename", Use.REPLACE),
        "_C.import_ir_module": Argument(1, "", Use.READ),
        "_C._save_jit_module": Argument(1, "", Use.REPLACE),
        "_C._load_jit_module_from_file": Argument(0, "", Use.READ),
        "_C._load_for_lite_interpreter": Argument(0, "", Use.READ),
        "_C._autograd._ProfilerResult.save": Argument(1, "", Use.REPLACE),
        "distributed.FileStore.__init__": Argument(1, "file_name", Use.UPDATE),
    },
    "ctypes": {"CDLL.__init__": Argument(1, "name", Use.READ)},
    "safetensors": {
        "serialize_file": Argument(1, "filename", Use.REPLACE),
        "safe_open": Argument(0, "filename", Use.READ),
    },
    "tokenizers": {
        "Tokenizer.save": Argument(1, "path", Use.REPLACE),
        "Tokenizer.from_file": Argument(0, "path", Use.READ),
        "models.Model.save": Argument(1, "folder", Use.FILL_FOLDER),
    },
    "huggingface_hub.file_download": {"xet_get": Argument(0, "incomplete_path", Use.UPDATE)},
    "h5py": {"File.__init__": Argument(1, "name", _by_mode, "mode")},
    "cv2": {"imwrite": Argument(0, "filename", Use.REPLACE), "imread": Argument(0, "filename", Use.READ)},
    "pyarrow": {
        "memory_map": Argument(0, "path", _by_mode, "mode"),
        "create_memory_map": Argument(0, "path", Use.REPLACE),
        "input_stream": Argument(0, "source", Use.READ),
        "output_stream": Argument(0, "source", Use.REPLACE),
        "RecordBatchFileWriter.__init__": Argument(1, "sink", Use.REPLACE),
        "RecordBatchStreamWriter.__init__": Argument(1, "sink", Use.REPLACE),
        "RecordBatchFileReader.__init__": Argument(1, "source", Use.READ),
        "RecordBatchStreamReader.__init__": Argument(1, "source", Use.READ),
    },
    "pyarrow.parquet": {
        "ParquetWriter.__init__": Argument(1, "where", Use.REPLACE),
        "ParquetFile.__init__": Argument(1, "source", Use.READ),
        "read_table": Argument(0, "source", Use.READ),
    },
    "pyarrow.feather": {
        "write_feather": Argument(1, "dest", Use.REPLACE),
        "read_table": Argument(0, "source", Use.READ),
    },
    "pyarrow.csv": {
        "write_csv": Argument(1, "output_file", Use.REPLACE),
        "read_csv": Argument(0, "input_file", Use.READ),
    },
}


def install(overlay: Overlay) -> None:
    for module in _TARGETS:
        when_imported(module, functools.partial(_patch, overlay, module))
    intercept("sqlite3.dbapi2:connect", Layer.SANDBOX, functools.partial(_connect, overlay))
    intercept("importlib.machinery:ExtensionFileLoader.create_module", Layer.SANDBOX, functools.partial(_load, overlay))
    when_imported("lmdb", functools.partial(_patch_lmdb, overlay))
    intercept("subprocess:Popen.__init__", Layer.SANDBOX, functools.partial(_redirect, overlay, _WORKING_FOLDER))


def _patch(overlay: Overlay, name: str, module: ModuleType) -> None:
    with together():
        for path, argument in _TARGETS[name].items():
            intercept(f"{name}:{path}", Layer.SANDBOX, functools.partial(_redirect, overlay, argument))
    if name == "pyarrow":
        redirect_class(module, "OSFile", functools.partial(_redirect, overlay, Argument(0, "path", _by_mode, "mode")))


def _load(overlay: Overlay, call: Call, loader: Any, spec: Any) -> Any:
    """A module that the run has compiled."""
    if not overlay.is_unchanged(spec.origin):
        spec.origin = real_path(overlay, spec.origin, Use.READ)
    return call(loader, spec)


def _patch_lmdb(overlay: Overlay, lmdb: ModuleType) -> None:
    def open_without_lock(call: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        """Even a reader writes to the lock file. No writer can be at work there, so it needs none."""
        if kwargs.get("readonly") and os.access(path, os.F_OK) and not overlay.locate(path).unprotected:
            kwargs["lock"] = False
        return call(path, *args, **kwargs)

    # Not through `intercept`, which would also replace `Environment`, the class that this is another name for.
    vars(lmdb)["open"] = functools.partial(open_without_lock, lmdb.open)


def _redirect(overlay: Overlay, argument: Argument, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    position, name, use, next_name = argument
    if not isinstance(use, Use):
        use = use(args[position + 1] if len(args) > position + 1 else kwargs.get(next_name))
    if len(args) > position:
        args = (*args[:position], real_path(overlay, args[position], use), *args[position + 1 :])
    elif name in kwargs:
        kwargs[name] = real_path(overlay, kwargs[name], use)
    return call(*args, **kwargs)


def real_path(overlay: Overlay, given: Any, use: Use) -> Any:
    if not isinstance(given, str | os.PathLike) or "://" in os.fsdecode(given):
        return given
    if use is Use.READ:
        if not os.access(given, os.F_OK) and not real.access(given, os.F_OK):
            return given  # The library has its own way to report a missing file.
        chosen = overlay.source(overlay.locate(given))
        if real.same(given, chosen):
            return given  # With its links unresolved, since a library may go by the file's extension.
    elif use is Use.FILL_FOLDER:
        chosen = overlay.to_change(overlay.locate(given))
    else:
        place = overlay.locate(given)
        chosen = overlay.to_write(place, keep_contents=use is Use.UPDATE)
        if not place.unprotected and chosen != place.path:
            # If the library deletes the copy, the original must not show through.
            overlay.hide(place)
    return Path(chosen) if isinstance(given, Path) else chosen


def _connect(overlay: Overlay, call: Call, database: Any, *args: Any, **kwargs: Any) -> Any:
    name = os.fsdecode(database)
    uri = urlsplit(name) if name.startswith("file:") else None
    path, options = (unquote(uri.path), parse_qs(uri.query)) if uri else (name, {})
    if path in ("", ":memory:") or options.get("mode") == ["memory"]:
        return call(database, *args, **kwargs)
    use = Use.READ if options.get("mode") == ["ro"] or options.get("immutable") == ["1"] else Use.UPDATE
    # These hold transactions that the main file does not have yet.
    for log in (f"{path}-wal", f"{path}-journal"):
        if use is Use.UPDATE and os.access(log, os.F_OK):
            real_path(overlay, log, use)
    chosen = real_path(overlay, path, use)
    return call(f"file:{quote(chosen)}?{uri.query}" if uri else chosen, *args, **kwargs)
