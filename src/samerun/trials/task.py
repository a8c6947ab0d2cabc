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

from samerun.errors import SamerunError
from samerun.inject.job import Job
from samerun.launch import Command, Launcher, Running
from samerun.launch.command import python_target
from samerun.launch.ranks import Port
from samerun.sandbox.temporary import remove_link
from samerun.trials import outputs
from samerun.trials.store import Record, RunFolder, named_sources
from samerun.trials.watch import read_inputs

_PLACEHOLDER = re.compile(r"\{(\{(?:out|port)\})\}|(?<!\$)\{(out|port)\}")
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Task:
    """`collect` is a glob of files to copy into the run's folder. `env` holds its share of the cores."""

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
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def with_cores(self, cores: int) -> "Task":
        """Where the number of processes is not known, each keeps the one thread that torchrun would give it."""
        if "OMP_NUM_THREADS" in {**os.environ, **self.command.env}:
            threads = {**os.environ, **self.command.env}["OMP_NUM_THREADS"]
        else:
            threads = str(max(1, cores // (self.processes or cores)))
        return dataclasses.replace(self, env={**self.env, "OMP_NUM_THREADS": threads})


def perform(task: Task, launcher: Launcher, stop: threading.Event) -> Record | None:
    """Run `task` in its fresh folder and store its record. If `stop` is set first, nothing is stored."""
    if not task.folder.out.is_dir():
        raise SamerunError(f"{task.folder.path} is not visible on {os.uname().nodename}. Put --store on a shared disk.")
    inputs, before = named_sources(task.command, task.cwd), outputs.snapshot(task.collect, task.cwd, task.store)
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
        running = launcher.start(command, _job(task, port), logs=task.folder.logs, cwd=task.cwd, env=env)
        stack.callback(running.stop)
        crash = _wait(running, stop, started, task.max_seconds)
        seconds = time.monotonic() - started
        if stop.is_set() and (crash or not running.done()):
            return None
    outputs.collect(task.folder, before, outputs.snapshot(task.collect, task.cwd, task.store))
    outputs.separate_appended(task.folder)
    inputs = {**read_inputs(task.folder.path / "inputs.jsonl"), **inputs}
    record = Record(str(command), seconds, crash, inputs, task.collect)
    task.folder.save(record)
    return record


def perform_alone(task: Task) -> Record | None:
    """For a worker on a cluster, which is stopped by being killed."""
    with Launcher(warm=False) as launcher:
        return perform(task, launcher, threading.Event())


def filled(text: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: match[1] or values[match[2]], text)


def _job(task: Task, port: Port) -> Job:
    target = python_target(task.command.argv)
    roots = [task.cwd, *([(task.cwd / target.name).resolve().parent] if target and not target.is_module else [])]
    watch = {
        "roots": list(map(str, roots)),
        "ignored": [str(task.store)],
        "log": str(task.folder.path / "inputs.jsonl"),
        "port": port.number if task.command.processes is None else None,
    }
    copies = {path: task.folder.path / f"template-{index}" for index, path in enumerate(task.configuration)}
    for path, copy in copies.items():
        copy.write_bytes(task.configuration[path])
    sandbox = {
        "overlay": str(task.folder.overlay),
        "passthrough": [str(task.folder.path)],
        "templates": {path: str(copy) for path, copy in copies.items()},
    }
    sandboxed = {"samerun.sandbox": sandbox} if task.overlay else {}
    return {"samerun.trials.watch": watch, "samerun.inject.teardown": {}, **sandboxed, **task.job}


def _wait(running: Running, stop: threading.Event, started: float, limit: float | None) -> str | None:
    """How the run failed, or None. Ranks that outlive a failed one would wait for it, so its end is the run's."""
    while True:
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
