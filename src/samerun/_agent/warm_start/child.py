"""Turns a fork of a parent into the process that was asked for, and runs its script as `python` itself would."""

import atexit
import builtins
import contextlib
import ctypes
import fcntl
import gc
import importlib
import io
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from samerun._agent import start
from samerun._agent.hooks import intercept
from samerun._agent.warm_start.preload import Preloaded, is_single_threaded
from samerun._core.launch.leading_imports import FRAMEWORKS, library_of
from samerun._core.launch.python_target import PythonTarget, is_spawned, python_target
from samerun._core.launch.request import ADOPTER, SET_BY_IMPORTS, STARTED_COLD, Request

_OWN_FOLDER = str(Path(__file__).parent) + os.sep


def run(request: Request, descriptors: list[int], preloaded: Preloaded) -> NoReturn:
    _enter(request, descriptors)
    if not request.preload or not preloaded.suits(request.preload, request.env_at_import):
        _start_cold(request)
    if start.comes_too_late(request.env):
        _start_cold(request)
    if is_spawned(request.argv):
        _become(request, ["-c", request.argv[-1]], "", preloaded)
        _run_to_its_end(lambda: exec(request.argv[-2], vars(sys.modules["__main__"])))
    target = python_target(request.argv)
    if target is None:
        _start_cold(request)
    folder = str(Path.cwd() if target.is_module else Path(target.name).resolve().parent)
    if preloaded.is_shadowed_by(folder):
        # What it spawns has that folder too.
        request.env.pop(ADOPTER, None)
        _start_cold(request)
    _become(request, ["-m" if target.is_module else target.name, *target.arguments], folder, preloaded)
    _watch_imports(request, preloaded)
    run_main(target)


def _enter(request: Request, descriptors: list[int]) -> None:
    if request.log is None:
        # Out of each other's way first, since one may have the number that another needs.
        beyond = max(request.descriptors, default=0) + 1
        moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, beyond) for descriptor in descriptors]
        for descriptor in descriptors:
            os.close(descriptor)
        for descriptor, number in zip(moved, request.descriptors, strict=True):
            os.dup2(descriptor, number)
            os.close(descriptor)
    else:
        log = os.open(request.log, os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
    os.chdir(request.cwd)


def _become(request: Request, argv: list[str], folder: str, preloaded: Preloaded) -> None:
    imported = preloaded.variables_set_by_imports()
    env = {**request.env, **imported, **({SET_BY_IMPORTS: " ".join(imported)} if ADOPTER in request.env else {})}
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv, sys.argv = list(request.argv), argv
    _forget_the_parent()
    with intercept.together():
        start.start()
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)


def _start_cold(request: Request) -> NoReturn:
    # The kernel confines only a lone thread. A parent with more has preloaded for a Python, which confines itself.
    if is_single_threaded() or not request.preload:
        start.prepare(request.argv, request.env)
    if ADOPTER in request.env:
        request.env[STARTED_COLD] = str(os.getpid())
    _execute_cold(request)


def _start_again_cold(request: Request) -> NoReturn:
    if request.log and os.path.samestat(os.fstat(1), Path(request.log).stat()):
        os.ftruncate(1, 0)
    # The processes that it spawns will prepare in the same way.
    request.env.pop(ADOPTER, None)
    os.chdir(request.cwd)
    _execute_cold(request)


def _execute_cold(request: Request) -> NoReturn:
    # Python ignores these, and that would outlast the exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(request.argv[0], request.argv, request.env)
    except OSError as error:
        os.write(2, os.fsencode(f"cannot start {request.argv[0]!r}: {error.strerror}\n"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def _forget_the_parent() -> None:
    """Renew what libraries take from the process at import. `random` reseeds itself at a fork."""
    importlib.invalidate_caches()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if process := sys.modules.get("multiprocessing.process"):
        vars(process)["ORIGINAL_DIR"] = str(Path.cwd())
        process.current_process().authkey = os.urandom(32)
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None


def _watch_imports(request: Request, preloaded: Preloaded) -> None:
    """Start again, cold, if the script prepares for an import that has already happened.

    The source shows most such scripts beforehand. This catches those that do it through a call.
    """
    awaited = {library_of(target) for target in request.preload} & {"numpy", "torch", *FRAMEWORKS} & sys.modules.keys()
    env, path, pid = dict(os.environ), set(sys.path), os.getpid()
    plain_import = builtins.__import__

    def watching(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        library = name.partition(".")[0]
        if level == 0 and library in awaited:
            other = PathFinder.find_spec(library, [entry for entry in sys.path if entry not in path])
            replaced = other and other.origin and other.origin != sys.modules[library].__file__
            if os.getpid() == pid and (replaced or preloaded.depends_on_change(env, os.environ)):
                _start_again_cold(request)
            awaited.difference_update({library, *FRAMEWORKS.get(library, ())})
            if library != "numpy":
                awaited.difference_update({"numpy", "torch"})
            if not awaited and builtins.__import__ is watching:
                builtins.__import__ = plain_import
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = watching


def run_main(target: PythonTarget) -> NoReturn:
    if target.is_module:
        _run_to_its_end(lambda: runpy._run_module_as_main(target.name))  # type: ignore[attr-defined]
    _run_to_its_end(lambda: _run_script(str(Path.cwd() / target.name)))


def _run_to_its_end(main: Callable[[], object]) -> NoReturn:
    code = 0
    try:
        main()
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
