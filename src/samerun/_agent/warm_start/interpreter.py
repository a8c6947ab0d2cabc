"""Run a script in this process as `python` itself would, but for the slow teardown at the end."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import runpy
import signal
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from samerun._core.launch.python_target import PythonTarget

_OWN_FOLDER = str(Path(__file__).parent) + os.sep


def run_main(target: PythonTarget) -> NoReturn:
    code = 0
    try:
        if target.is_module:
            runpy._run_module_as_main(target.name)  # type: ignore[attr-defined]
        else:
            _run_script(str(Path.cwd() / target.name))
    except SystemExit as request:
        code = _exit_code(request)
    except BaseException as error:
        code = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        error.__traceback__ = _without_own_frames(error.__traceback__)
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        sys.excepthook(type(error), error, error.__traceback__)
    _finish(code)


def _run_script(file: str) -> None:
    names = vars(sys.modules["__main__"])
    names.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), names)


def _exit_code(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) & 0xFF
    print(request.code, file=sys.stderr)
    return 1


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    kept = []
    while trace is not None:
        if not trace.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
            kept.append(trace)
        trace = trace.tb_next
    for entry in reversed(kept):
        entry.tb_next, trace = trace, entry
    return trace


def _finish(code: int) -> NoReturn:
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        _close_files()
        ctypes.CDLL(None).fflush(None)
        if code < 0:
            signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
    finally:
        os._exit(code)


def _close_files() -> None:
    """Teardown is what writes out a file that the script never closed."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    # The parent's objects are frozen, and so not listed.
    files = [item for item in gc.get_objects() if issubclass(type(item), io.IOBase.__base__ or io.IOBase)]
    files.sort(key=_closing_order)
    for method in ("flush", "close"):
        for file in files:
            with contextlib.suppress(Exception):
                if file.writable():
                    getattr(file, method)()


def _closing_order(file: object) -> int:
    """Wrappers close before what they wrap: text, then compression, then buffers, then descriptors."""
    if isinstance(file, io.TextIOWrapper):
        return 0
    if isinstance(file, io.BufferedWriter | io.BufferedRandom):
        return 2
    return 3 if isinstance(file, io.RawIOBase) else 1
