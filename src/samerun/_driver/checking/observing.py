"""Runs sides under the recorder, and reads their records."""

import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, Memory, ModelSize, Recording, Skim
from samerun._core.launch.python_target import python_target
from samerun._core.model_size import Refusal, left_in
from samerun._core.record import schema
from samerun._driver.checking import shrinking
from samerun._driver.launch.memory import machine_memory
from samerun._driver.launch.process_count import asked_processes
from samerun._driver.launch.ranks import has_gpu
from samerun._driver.launch.waiting import Watch, wait_for
from samerun._driver.launch.workspace import GPU_INQUIRY, GPU_REQUEST, Setup, Workspace, wanted_gpus
from samerun._driver.records.reader import read_run, record_files
from samerun._driver.records.run import Run
from samerun._driver.settings import Settings

# Where neither command says how many it wants.
_PRETENDED_GPUS = 8


@dataclasses.dataclass
class Side:
    """Its record may be from long ago."""

    setup: Setup
    run: Run
    folder: Path

    def __str__(self) -> str:
        return str(self.setup.command)


@dataclasses.dataclass
class Observed(Side):
    watch: Watch

    @property
    def failed(self) -> bool:
        endings = {stream.end.how if stream.end else "" for stream in self.run.streams}
        if endings == {"finished"} and not any(self.watch.exit_codes):
            return False
        if "stopped" in endings and "crashed" not in endings:
            return False
        return self.watch.hung or any(self.watch.exit_codes) or bool(endings - {"finished"})


def observe(workspace: Workspace, setups: Sequence[Setup], is_first: bool = False) -> list[Observed]:
    """Both sides run at once where they can. The first look settles the stand-in and the shrinking for later ones."""
    # Only a command that samerun launches is known to take its port from the environment, and even it may not.
    workspace.ports_clash |= any(setup.command.processes is None or _sets_its_port(setup) for setup in setups)
    if workspace.gpu_request is None:
        sides = _run_fitting(workspace, setups, is_first)
        if sides and not (is_first and any(map(_gave_up_on_gpus, sides))):
            return sides
        workspace.gpu_request = workspace.gpu_request or ""
    workspace.gpus = {**_wanted(setups), **workspace.gpus}
    with_gpus = [dataclasses.replace(setup, gpus=workspace.gpus[setup.name]) for setup in setups]
    return _run_fitting(workspace, with_gpus, is_first)


def _wanted(setups: Sequence[Setup]) -> dict[str, int]:
    """For both, as on one real machine. A side that names no launcher is one process, if the other names one."""
    otherwise = 1 if any(wanted_gpus(setup.command) for setup in setups) else _PRETENDED_GPUS
    return {setup.name: _visible(setup, wanted_gpus(setup.command) or otherwise) for setup in setups}


def _visible(setup: Setup, gpus: int) -> int:
    listed = setup.command.env.get("CUDA_VISIBLE_DEVICES")
    if listed in ("", "-1"):
        return 0
    return gpus if listed is None or wanted_gpus(setup.command) else len(listed.split(","))


def _sets_its_port(setup: Setup) -> bool:
    target = python_target(setup.command.argv)
    if target is None or target.is_module or not (script := setup.command.cwd / target.name).is_file():
        return True
    return any(mark in script.read_bytes() for mark in (b"MASTER_PORT", b"tcp://", b"init_method"))


def _gave_up_on_gpus(observed: Observed) -> bool:
    """A script may insist on a GPU, start a process for each of none, or have a CPU path that nobody ever ran."""
    return not (observed.run.trained or observed.watch.hung) and (observed.folder / GPU_INQUIRY).exists()


class _Crowded(Exception):
    """The sides' models fit the memory, but not both at once."""


def _run_fitting(workspace: Workspace, setups: Sequence[Setup], is_first: bool) -> list[Observed]:
    """Again if the sides must take turns, or if the script does not bear all of the shrinking."""
    try:
        sides = _run(workspace, setups)
    except _Crowded:
        workspace.is_crowded = True
        return _run_fitting(workspace, setups, is_first)
    if workspace.shrink and is_first and sides and not workspace.is_shrink_settled:
        crashed = [side.watch for side in sides if side.failed and not side.run.trained]
        output = "\n".join(one.running.output(i, 200) for one in crashed for i in range(len(one.exit_codes)))
        if how := shrinking.gentler(workspace.shrink, output):
            workspace.shrink = how
            return _run_fitting(workspace, setups, is_first)
        workspace.is_shrink_settled = all(side.run.trained for side in sides)
    return sides


def _require_sizes(workspace: Workspace, setups: Sequence[Setup], watches: Sequence[Watch]) -> None:
    for setup, watch in zip(setups, watches, strict=False):
        folder = watch.record.parent
        if refusals := left_in(folder, Refusal):
            for other in watches:
                other.finish()
            refusal = min(refusals, key=lambda one: one.is_crowded)
            raise _Crowded if refusal.is_crowded else shrinking.refused(setup, refusal, workspace.shrink)
        if workspace.shrink and any(status.steps for status in watch.statuses) and not shrinking.shrunk_in(folder):
            raise shrinking.nothing_to_shrink(setup, folder)


def _model_size(workspace: Workspace, setup: Setup, folders: dict[str, Path], setups: Sequence[Setup]) -> ModelSize:
    at_once = setups if workspace.side_by_side else [setup]
    processes = sum(len(one.command.ranks or ()) or wanted_gpus(one.command) or 1 for one in at_once)
    beside = tuple(str(folders[one.name]) for one in at_once if one is not setup)
    memory = Memory(machine_memory(), processes, beside, has_gpu())
    return ModelSize(str(folders[setup.name]), workspace.shrink, memory)


def _run(workspace: Workspace, setups: Sequence[Setup]) -> list[Observed]:
    """It ends at once if a side asks for a GPU while the stand-in is off, and then gives nothing."""
    watches: list[Watch] = []
    was_off = workspace.gpu_request is None

    def tick() -> bool:
        _show(workspace, setups, watches)
        _require_sizes(workspace, setups, watches)
        files = (watch.record.parent / GPU_REQUEST for watch in watches if was_off)
        if file := next(filter(Path.exists, files), None):
            workspace.gpu_request = _described(json.loads(file.read_text()))
        return bool(file or (not all(watch.over for watch in watches) and workspace.must_stop()))

    folders = {setup.name: workspace.new_folder(setup.name) for setup in setups}
    for setup in setups:
        folder = folders[setup.name]
        record, diagnostics = folder / "record", folder / "diagnostics"
        record.mkdir()
        diagnostics.mkdir()
        recording = Recording(str(record), checking=True, diagnostics=str(diagnostics))
        sized = _model_size(workspace, setup, folders, setups)
        job = Job(recording=recording, skim=_skim(workspace.settings, setup, folder), model_size=sized)
        running = workspace.start(setup, job, folder)
        watches.append(Watch(running, record, diagnostics, workspace.settings.timeout))
        if (not workspace.side_by_side or setup is setups[-1]) and not wait_for(watches, tick):
            return _so_far(setups, watches, workspace.cut_short) if workspace.cut_short else []
    return [read_side(setup, watch) for setup, watch in zip(setups, watches, strict=True)]


def _described(asked: dict[str, str]) -> str:
    return f"{asked['asked_for']}, {Path(asked['file']).name}:{asked['line']}" if asked["file"] else ""


def _so_far(setups: Sequence[Setup], watches: Sequence[Watch], reason: str) -> list[Observed]:
    sides = list(map(read_side, setups, watches))
    if len(sides) < len(setups) or not all(side.run.trained for side in sides):
        raise SamerunError(f"Nothing is known yet: {reason} before both sides had taken a step.")
    for stream in (stream for side in sides for stream in side.run.streams):
        stream.end = stream.end or schema.End("stopped", time.time())
    return sides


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
    return Observed(setup, run, watch.record.parent, watch)
