"""Start commands, warm where that changes nothing."""

import dataclasses
import functools
import os
import shutil
import socket
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, environment
from samerun._core.launch.leading_imports import preloads
from samerun._core.launch.python_target import PYTHON, is_spawned, python_target
from samerun._core.launch.request import ADOPTER, SET_BY_IMPORTS, Request
from samerun._core.overlay import Layout
from samerun._driver.launch.adoption import Adopter
from samerun._driver.launch.command import Command
from samerun._driver.launch.pool import Parent, Pool
from samerun._driver.launch.process import Process
from samerun._driver.launch.process_count import is_launcher
from samerun._driver.launch.ranks import Port, rank_environments
from samerun._driver.launch.running import Running

# Each needs a parent of its own, which stays in memory.
_MOST_ADOPTED = 16

# Unbuffered as under torchrun, so that a process which is stopped has written all its output.
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


class Launcher:
    """Thread-safe. Nothing that it starts outlives its `with` block, or this process."""

    def __init__(self, *, warm: bool = True) -> None:
        self._warm = warm
        self._pool = Pool()
        self._started: list[Running] = []
        self._closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> "Launcher":
        self._closed = False
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._closed = True
            started, self._started = self._started, []
        try:
            for running in started:
                running.stop()
        finally:
            with self._lock:
                self._pool.close()

    def start(
        self,
        command: Command,
        job: Job,
        *,
        logs: Path,
        cwd: Path | None = None,
        env: Mapping[str, str] = MappingProxyType({}),
        adopts: bool = False,
    ) -> Running:
        """Returns at once. Process i writes its output to `logs`/i.log.

        With `adopts`, the Python processes that the command starts are warm too.
        """
        cwd = (cwd or Path.cwd()).absolute()
        if not cwd.is_dir():
            raise SamerunError(f"Cannot run in {cwd}: there is no such folder.")
        base = environment(job, {**_DEFAULTS, **os.environ, "PWD": str(cwd), **command.env, **env})
        base.pop(ADOPTER, None)
        argv = _with_its_python(command.argv, cwd, base) if self._warm else list(command.argv)
        preload = _preloads(argv, cwd, base) if self._warm else []
        adopter = Adopter() if adopts and self._warm and sys.platform == "linux" else None
        if adopter:
            base[ADOPTER] = adopter.name
        port, environments = None, [base]
        if command.processes is not None:
            port = Port()
            environments = rank_environments(command.processes, port, base, command.ranks)
        logs.mkdir(parents=True, exist_ok=True)
        processes: list[Process] = []
        running = Running(processes, port, adopter)
        with self._lock:
            self._started = [*(other for other in self._started if not other.is_gone), running]
            for index, variables in enumerate(environments):
                log = logs.absolute() / f"{index}.log"
                log.write_bytes(b"")
                request = Request(argv if preload else list(command.argv), variables, str(cwd), str(log), preload)
                processes.append(Process(request, functools.partial(self._submit, len(environments), (), ())))
        if adopter:
            adopter.open(functools.partial(self._adopt, running, job, base, [preload]), running.pids, running.lock)
        return running

    def forget(self, folder: Path) -> None:
        """Free the warm interpreters that have imported from `folder`, which no further command will."""
        with self._lock:
            self._pool.retire_users_of(folder)

    def _submit(
        self, ranks: int, descriptors: Sequence[int], taken: Collection[Parent], request: Request
    ) -> tuple[Parent, socket.socket]:
        with self._lock:
            if self._closed:
                raise SamerunError("The run was interrupted before this command could start.")
            return self._pool.submit(request, ranks, descriptors, taken)

    def _adopt(
        self,
        running: Running,
        job: Job,
        base: Mapping[str, str],
        scripts: list[list[str]],
        asked: Request,
        descriptors: Sequence[int],
    ) -> Process | None:
        """`scripts` has the preloads of the command's scripts so far. A spawned process imports the last one again."""
        preload = scripts[-1] if is_spawned(asked.argv) else _preloads(asked.argv, Path(asked.cwd), asked.env)
        if not preload or (not (is_spawned(asked.argv) or is_launcher(asked.argv)) and running.has_rank_of(asked.env)):
            return None
        scripts.append(preload)
        request = dataclasses.replace(asked, preload=preload, earlier=_earlier(asked.env, job, base))
        with running.lock:
            taken = running.parents()
            if running.is_stopped or len(taken) > _MOST_ADOPTED or not Path(asked.cwd).is_dir():
                return None
            running.adopted.append(
                Process(request, functools.partial(self._submit, 2 * len(taken), descriptors, taken))
            )
            return running.adopted[-1]


def python_of(command: Command) -> str:
    """The interpreter that it names or that its program starts with. For any other program, the one on PATH."""
    env = {**os.environ, **command.env}
    first = _with_its_python(command.argv, command.cwd, env)[0]
    name = first if PYTHON.fullmatch(Path(first).name) else "python"
    return str(Path(shutil.which(name, path=env.get("PATH")) or sys.executable).absolute())


def _preloads(argv: Sequence[str], cwd: Path, env: Mapping[str, str]) -> list[str]:
    target = python_target(argv)
    return preloads(target, cwd, env.get("PYTHONPATH", "").split(os.pathsep)[1:]) if target else []


def _with_its_python(argv: Sequence[str], cwd: Path, env: Mapping[str, str]) -> list[str]:
    """As the system would start a program that is a Python script, such as torchrun."""
    program = shutil.which(str(cwd / argv[0]) if os.sep in argv[0] else argv[0], path=env.get("PATH"))
    if program is None or python_target(argv) or not os.access(program, os.R_OK):
        return list(argv)
    with Path(program).open("rb") as file:
        mark, _, python = os.fsdecode(file.readline(512)).strip().partition("#!")
    is_script = not mark and " " not in python and PYTHON.fullmatch(Path(python).name)
    return [python, program, *argv[1:]] if is_script else list(argv)


def _earlier(env: Mapping[str, str], job: Job, base: Mapping[str, str]) -> dict[str, str | None]:
    layout = Layout(job.sandbox.overlay) if job.sandbox else None
    folders = (str(layout.folder), str(layout.short_link)) if layout else ()
    confined = (name for name, value in env.items() if any(folder in value for folder in folders))
    return {name: base.get(name) for name in (*confined, *env.get(SET_BY_IMPORTS, "").split())}
