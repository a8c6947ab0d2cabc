"""One run, from its start to its record. This is what every executor calls, on whichever machine."""

import contextlib
import dataclasses
import os
import re
import signal
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, Sandbox
from samerun._driver.launch import Command, Launcher, Running
from samerun._driver.launch.overlays import remove_link
from samerun._driver.launch.ranks import Port
from samerun._driver.trials import outputs
from samerun._driver.trials.dependencies import Observer
from samerun._driver.trials.folders import Record, RunFolder
from samerun._driver.trials.privacy import Hider

_PLACEHOLDER = re.compile(r"\{(\{(?:out|port)\})\}|(?<!\$)\{(out|port)\}")
_POLL_SECONDS, _CLAIM_SECONDS = 0.02, 1.0
# A scheduler signals all of a job's processes, and the command may end before the worker has heard.
_SIGNAL_SECONDS = 0.5


@dataclass(frozen=True)
class Task:
    """`collect` is a glob of files to copy into the run's folder. `env` holds its share of the cores.

    `claim` tells this attempt from others in the same folder. `variables` are digests for its record.
    """

    command: Command
    job: Job
    folder: RunFolder
    cwd: Path
    store: Path
    overlay: bool
    max_seconds: float | None
    collect: str | None
    processes: int | None
    configuration: Mapping[str, bytes]
    claim: str
    variables: dict[str, str]
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def hider(self) -> Hider:
        return Hider([str(self.command)], self.configuration.values())

    def with_cores(self, cores: int) -> "Task":
        """Where the number of processes is not known, each keeps the one thread that torchrun would give it."""
        if "OMP_NUM_THREADS" in {**os.environ, **self.command.env}:
            threads = {**os.environ, **self.command.env}["OMP_NUM_THREADS"]
        else:
            threads = str(max(1, cores // (self.processes or cores)))
        return dataclasses.replace(self, env={**self.env, "OMP_NUM_THREADS": threads})


def perform(task: Task, launcher: Launcher, stop: threading.Event, is_remote: bool = False) -> Record | None:
    """Run `task` in its fresh folder and store its record. If `stop` is set first, nothing is stored."""
    if not task.folder.out.is_dir():
        raise SamerunError(f"{task.folder.path} is not visible on {os.uname().nodename}. Put --store on a shared disk.")
    before = outputs.snapshot(task.collect, task.cwd, task.store)
    observer = Observer(task.command, task.cwd, task.folder, task.store, in_place=not task.overlay)
    with contextlib.ExitStack() as stack:
        port = Port()
        stack.callback(port.release)
        stack.callback(remove_link, task.folder.overlay)
        values = {"out": str(task.folder.out), "port": str(port.number)}
        command = Command(
            tuple(filled(word, values) for word in task.command.argv),
            {name: filled(value, values) for name, value in task.command.env.items()},
            task.command.processes,
        )
        # torchrun takes its options from variables that start with PET_.
        env = {"SAMERUN_OUT": values["out"], "MASTER_PORT": values["port"], "PET_MASTER_PORT": values["port"]}
        env = {name: value for name, value in {**env, **task.env}.items() if name not in command.env}
        started = time.monotonic()
        running = launcher.start(command, _job(task, port, observer), logs=task.folder.logs, cwd=task.cwd, env=env)
        stack.callback(running.stop)
        crash = _wait(task, running, observer, stop, started)
        seconds = time.monotonic() - started
        # A script that is told to end may save, print its metric and exit with 0.
        if stop.wait(_SIGNAL_SECONDS * is_remote) or not task.folder.is_claimed_by(task.claim):
            return None
    outputs.collect(task.folder, before, outputs.snapshot(task.collect, task.cwd, task.store))
    outputs.separate_appended(task.folder)
    inputs, possible = observer.dependencies(task.configuration, is_remote)
    record = task.hider.record(Record(str(command), seconds, crash, inputs, task.collect, possible, task.variables))
    task.folder.save(record)
    return record


def perform_alone(task: Task, environment: Mapping[str, str], stop: threading.Event) -> Record | None:
    """For a worker on a cluster. The command inherits `environment`, and not the worker's own."""

    class Apart(Launcher):
        def start(self, *args: Any, **options: Any) -> Running:
            with mock.patch.dict(os.environ, environment, clear=True):
                return super().start(*args, **options)

    if task.folder.out.is_dir() and not task.folder.is_claimed_by(task.claim):
        return None
    if finished := task.folder.load():
        return finished
    task.folder.start_again()
    with Apart(warm=False) as launcher:
        return perform(task, launcher, stop, is_remote=True)


def filled(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: match[1] or values[match[2]], text)


def _job(task: Task, port: Port, observer: Observer) -> Job:
    log = observer.input_log(port.number if task.command.processes is None else None)
    copies = {path: task.folder.path / f"template-{index}" for index, path in enumerate(task.configuration)}
    for path, copy in copies.items():
        copy.write_bytes(task.configuration[path])
    templates = {path: str(copy) for path, copy in copies.items()}
    sandbox = Sandbox(str(task.folder.overlay), (str(task.folder.path),), templates) if task.overlay else None
    return Job(input_log=log, sandbox=sandbox, keeps_process_groups=True) | task.job


def _wait(task: Task, running: Running, observer: Observer, stop: threading.Event, started: float) -> str | None:
    """How the run failed, or None. Ranks that outlive a failed one would wait for it, so its end is the run's."""
    limit, claim_checked = task.max_seconds, started
    while True:
        observer.look(running)
        if time.monotonic() - claim_checked > _CLAIM_SECONDS:
            claim_checked = time.monotonic()
            if not task.folder.is_claimed_by(task.claim):
                return None
        codes = running.exit_codes()
        if failed := [(rank, code) for rank, code in enumerate(codes) if code]:
            rank, code = failed[0]
            how = f"exited with {code}" if code > 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
            ending = running.output(rank, 12).rstrip()
            return f"{f'rank {rank}' if len(codes) > 1 else 'it'} {how}" + (f":\n{ending}" if ending else "")
        if limit is not None and None in codes and time.monotonic() - started > limit:
            return f"it was stopped after {limit:g} seconds"
        if None not in codes or stop.wait(_POLL_SECONDS):
            return None
