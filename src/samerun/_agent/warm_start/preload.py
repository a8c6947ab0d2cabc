"""The libraries that a warm parent holds, and whether a given script may use them."""

import collections
import contextlib
import functools
import gc
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from samerun._agent.hooks.intercept import index_aliases
from samerun._core.launch.leading_imports import AS_MAIN, imported_by
from samerun._core.launch.request import DIFFER_BY_RUN, matters_at_import

# These start threads or claim a device when they are imported, and neither survives a fork.
_UNFORKABLE = ("deepspeed", "jax", "tensorflow", "torch_xla")
# Frameworks ask at import whether there is a GPU, and torch's usual way to answer starts the driver. Arrow, which comes
# with pandas and datasets, would start a thread.
_WHILE_IMPORTING = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}


class _Absent:
    """The last finder, which so hears of the optional packages that libraries look for in vain."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        self.names.add(name)

    def __enter__(self) -> None:
        sys.meta_path.append(self)

    def __exit__(self, *exception: object) -> None:
        sys.meta_path.remove(self)


class Preloaded:
    def __init__(self) -> None:
        self.started_with = dict(os.environ)
        self._read: set[str] = set()
        self._tried: set[str] = set()
        self._failed: set[str] = set()
        self._absent = _Absent()

    def load(self, targets: Iterable[str]) -> None:
        new = [target for target in targets if target not in self._tried]
        if not new:
            return
        self._tried.update(new)
        gc.disable()
        with _kept_forkable(), _noting_reads(self._read), self._absent:
            for target in new:
                try:
                    with _gpus_counted_in_a_fork():
                        _import(target)
                except (Exception, SystemExit):
                    self._failed.add(target)
        index_aliases()
        # Otherwise each child's first collection would walk, and so copy, the whole heap.
        gc.freeze()
        gc.enable()

    def suits(self, targets: Iterable[str], env: Mapping[str, str]) -> bool:
        """Whether a fork of this process is as good as a fresh one that imports `targets` under `env`."""
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return (
            self._failed.isdisjoint(targets)
            and not self.depends_on_change(self.started_with, env)
            and not any(name in sys.modules for name in _UNFORKABLE)
            and is_single_threaded()
            and not (cuda and cuda._is_in_bad_fork())
        )

    def is_shadowed_by(self, folder: str) -> bool:
        """Whether a fresh process, with `folder` first on its path, would import other code than this one holds."""
        try:
            names = {entry.name.partition(".")[0] for entry in Path(folder).iterdir()}
        except OSError:
            return False
        for name in names & ((sys.modules.keys() | self._absent.names) - {"__main__", "samerun"}):
            spec = PathFinder.find_spec(name, [folder])
            loaded = getattr(sys.modules[name], "__file__", spec and spec.origin) if name in sys.modules else None
            if spec and spec.origin and spec.origin != loaded:
                return True
        return False

    def depends_on_change(self, before: Mapping[str, str], after: Mapping[str, str]) -> bool:
        changed = {name for name, _ in before.items() ^ after.items()}
        return any(name in self._read or matters_at_import(name) for name in changed - DIFFER_BY_RUN)

    def variables_set_by_imports(self) -> dict[str, str]:
        return dict(os.environ.items() - self.started_with.items())


def is_single_threaded() -> bool:
    """Native threads count too, where the system lists them."""
    return max(len(threading.enumerate()), len(list(Path("/proc/self/task").glob("*")))) == 1


def _import(target: str) -> None:
    module, _, name = target.partition(":")
    if module == "?":
        with contextlib.suppress(ImportError):
            _import(name)
    elif name == AS_MAIN:
        spec = importlib.util.find_spec(module)
        for wanted in imported_by(Path(spec.origin)) if spec and spec.origin else ():
            _import(f"?:{wanted}")
    else:
        __import__(module, fromlist=[name] if name else [])


@contextlib.contextmanager
def _kept_forkable() -> Iterator[None]:
    before = {name: os.environ[name] for name in _WHILE_IMPORTING if name in os.environ}
    os.environ.update(_WHILE_IMPORTING)
    try:
        yield
    finally:
        for name in _WHILE_IMPORTING:
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _gpus_counted_in_a_fork() -> Iterator[None]:
    """With no driver to ask, torch counts them in a way after which it refuses CUDA and its seeds in any fork."""
    native = getattr(sys.modules.get("torch"), "_C", None)
    if (count := getattr(native, "_cuda_getDeviceCount", None)) is None:
        yield
        return
    vars(native)["_cuda_getDeviceCount"] = functools.partial(_in_a_fork, count)
    try:
        yield
    finally:
        vars(native)["_cuda_getDeviceCount"] = count


@functools.cache
def _in_a_fork(count: Callable[[], int]) -> int:
    if not (child := os.fork()):
        try:
            os._exit(count())
        finally:
            os._exit(0)
    return max(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), 0)


@contextlib.contextmanager
def _noting_reads(names: set[str]) -> Iterator[None]:
    kind: Any = type(os.environ)
    get = kind.__getitem__

    by_caller: dict[tuple[str, str, int], set[str]] = collections.defaultdict(set)

    def noting(environ: Any, name: str) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name in ("get", "__contains__") and caller.f_back:
            caller = caller.f_back
        by_caller[caller.f_code.co_filename, caller.f_code.co_name, caller.f_lineno].add(os.fsdecode(name))
        return get(environ, name)

    everything = set(os.environ)
    kind.__getitem__ = noting
    try:
        yield
    finally:
        kind.__getitem__ = get
        # A copy of the whole environment, as is made for a subprocess, is no interest in each variable.
        names.update(*(read for key, read in by_caller.items() if key[1] == "getenv" or not everything <= read))
