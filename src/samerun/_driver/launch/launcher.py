"""Start commands, warm where that changes nothing."""

import os
import socket
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, environment
from samerun._core.launch.leading_imports import preloads
from samerun._core.launch.python_target import python_target
from samerun._core.launch.request import Request
from samerun._driver.launch.command import Command
from samerun._driver.launch.pool import Parent, Pool
from samerun._driver.launch.process import Process
from samerun._driver.launch.ranks import Port, rank_environments

_LONGEST_OUTPUT = 1 << 20

# Unbuffered as under torchrun, so that a process which is stopped has written all its output.
_DEFAULTS = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


class Running:
    """One process for each rank, or one for a command that launches itself. Thread-safe."""

    def __init__(self, processes: Sequence[Process], port: Port | None) -> None:
        self._processes = processes
        self._port = port
        self._lock = threading.RLock()

    def exit_codes(self) -> list[int | None]:
        """None while a process is alive, and -N if signal N ended it."""
        with self._lock:
            codes = [process.exit_code() for process in self._processes]
            if self._port and None not in codes:
                self._port.release()
            return codes

    def done(self) -> bool:
        return None not in self.exit_codes()

    def output(self, index: int, last_lines: int = 40) -> str:
        """The end of what a process has written, standard output and errors together."""
        with self._processes[index].log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LONGEST_OUTPUT))
            lines = log.read().decode(errors="replace").removesuffix("\n").split("\n")
        # A progress bar redraws its line; a terminal would show the last drawing.
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines[max(0, len(lines) - last_lines) :])

    def cpu_seconds(self) -> float:
        """Used so far by the processes and all their descendants. It never falls, and stands still in an idle hang."""
        with self._lock:
            return sum(process.cpu_seconds() for process in self._processes)

    def pids(self) -> list[int]:
        """The started processes and all their descendants, orphans included."""
        with self._lock:
            return [pid for process in self._processes for pid in process.pids()]

    def stop(self) -> None:
        """Kill whatever is left, and return once it is gone."""
        with self._lock:
            for process in self._processes:
                process.let_go()
            for process in self._processes:
                process.wait_until_gone()
            if self._port:
                self._port.release()


class Launcher:
    """Thread-safe. Nothing that it starts outlives its `with` block, or this process."""

    def __init__(self, *, warm: bool = True) -> None:
        self._warm = warm
        self._pool = Pool()
        self._started: dict[Running, list[Process]] = {}
        self._closed = False
        self._lock = threading.RLock()

    def __enter__(self) -> "Launcher":
        self._closed = False
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._closed = True
            started, self._started = self._started, {}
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
    ) -> Running:
        """Returns at once. Process i writes its output to `logs`/i.log."""
        cwd = (cwd or Path.cwd()).absolute()
        if not cwd.is_dir():
            raise SamerunError(f"Cannot run in {cwd}: there is no such folder.")
        base = environment(job, {**_DEFAULTS, **os.environ, "PWD": str(cwd), **command.env, **env})
        target = python_target(command.argv) if self._warm else None
        preload = preloads(target, cwd, base["PYTHONPATH"].split(os.pathsep)[1:]) if target else []
        port, environments = None, [base]
        if command.processes is not None:
            port = Port()
            environments = rank_environments(command.processes, port, base, command.ranks)
        logs.mkdir(parents=True, exist_ok=True)

        def submit(request: Request) -> tuple[Parent, socket.socket]:
            with self._lock:
                if self._closed:
                    raise SamerunError("The run was interrupted before this command could start.")
                return self._pool.submit(request, len(environments))

        processes: list[Process] = []
        running = Running(processes, port)
        with self._lock:
            self._started = {run: its for run, its in self._started.items() if not all(one.ended for one in its)}
            self._started[running] = processes
            for index, variables in enumerate(environments):
                log = logs.absolute() / f"{index}.log"
                log.write_bytes(b"")
                processes.append(Process(Request(list(command.argv), variables, str(cwd), str(log), preload), submit))
        return running
