"""Runs sides under the recorder, and reads their records."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samerun._core.jobs import Job, Recording, Skim
from samerun._core.launch.python_target import python_target
from samerun._driver.launch.process_count import asked_processes
from samerun._driver.launch.waiting import Watch, wait_for
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.records.reader import read_run, record_files
from samerun._driver.records.run import Run
from samerun._driver.settings import Settings


@dataclasses.dataclass
class Observed:
    setup: Setup
    run: Run
    watch: Watch
    folder: Path

    @property
    def stand_in(self) -> dict[str, Any] | None:
        """What first asked for a GPU that is not there."""
        marker = self.folder / "stand-in.json"
        return json.loads(marker.read_text()) if marker.exists() else None

    @property
    def failed(self) -> bool:
        endings = {stream.end.how if stream.end else "" for stream in self.run.streams}
        if endings == {"finished"} and not any(self.watch.exit_codes):
            return False
        if "stopped" in endings and "crashed" not in endings:
            return False
        return self.watch.hung or any(self.watch.exit_codes) or bool(endings - {"finished"})


def observe(workspace: Workspace, setups: Sequence[Setup]) -> list[Observed]:
    """Both sides run at once where they can."""
    # Only a command that samerun launches is known to take its port from the environment, and even it may not.
    workspace.ports_clash |= any(setup.command.processes is None or _sets_its_port(setup) for setup in setups)
    first = _run(workspace, setups)
    if not any(map(_wants_gpus_from_the_start, first)):
        return first
    return _run(workspace, [dataclasses.replace(setup, eager_gpus=True) for setup in setups])


def _sets_its_port(setup: Setup) -> bool:
    target = python_target(setup.command.argv)
    if target is None or target.is_module or not Path(target.name).is_file():
        return True
    return any(mark in Path(target.name).read_bytes() for mark in (b"MASTER_PORT", b"tcp://", b"init_method"))


def _wants_gpus_from_the_start(observed: Observed) -> bool:
    if observed.setup.eager_gpus:
        return False
    if (observed.folder / "stand-in-hint.json").exists() and observed.stand_in is None:
        return True
    if observed.run.trained:
        return False
    # A script that insists on a GPU, or counts them, has already given up by the time that it asks for one.
    output = " ".join(observed.watch.running.output(index, 3) for index in range(len(observed.watch.exit_codes)))
    return any(word in output.lower() for word in ("cuda", "gpu", "nccl"))


def _run(workspace: Workspace, setups: Sequence[Setup]) -> list[Observed]:
    watches: list[Watch] = []
    for setup in setups:
        folder = workspace.new_folder(setup.name)
        record, diagnostics = folder / "record", folder / "diagnostics"
        record.mkdir()
        diagnostics.mkdir()
        recording = Recording(str(record), checking=True, diagnostics=str(diagnostics))
        job = Job(recording=recording, skim=_skim(workspace.settings, setup, folder))
        running = workspace.start(setup, job, folder)
        watches.append(Watch(running, record, diagnostics, workspace.settings.timeout))
        if not workspace.side_by_side:
            wait_for(watches, lambda: _show(workspace, setups, watches))
    wait_for(watches, lambda: _show(workspace, setups, watches))
    return [read_side(setup, watch) for setup, watch in zip(setups, watches, strict=True)]


def _skim(settings: Settings, setup: Setup, folder: Path) -> Skim | None:
    if not settings.max_samples:
        return None
    ranks = list(setup.command.ranks) if setup.command.ranks else None
    return Skim(str(folder), settings.skim_seconds, settings.max_samples, settings.train_seconds, ranks)


def _show(workspace: Workspace, setups: Sequence[Setup], watches: Sequence[Watch]) -> None:
    parts = []
    for setup, watch in zip(setups, watches, strict=False):
        steps = max((status.steps for status in watch.statuses), default=0)
        parts.append(f"{setup.name} {'done' if watch.over else f'at step {steps:,}' if steps else 'starting'}")
    workspace.progress(f"observing: {', '.join(parts)}", None)


def read_side(setup: Setup, watch: Watch) -> Observed:
    run = read_run(watch.record) if record_files(watch.record) else Run([], watch.record)
    run.hung = watch.hung and not run.skimmed
    run.asked_processes = asked_processes(setup.command)
    return Observed(setup, run, watch, watch.record.parent)
