"""`check --resume-at`: runs the candidate past its own checkpoint, and again from the files as they were there."""

from collections.abc import Callable
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, Recording, RestartWatch
from samerun._driver.checking.failures import failure
from samerun._driver.checking.observing import Observed, read_side
from samerun._driver.launch import overlays
from samerun._driver.launch.waiting import Watch, wait_for
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.records.run import Restart


def restart(workspace: Workspace, side: Observed) -> Restart | None:
    """One run both writes the checkpoint and goes on unbroken, so even a script with no seed can be compared."""
    step = workspace.settings.resume_at
    if step is None or side.failed or workspace.must_stop():
        return None
    if side.run.first.process.replica:
        raise SamerunError("--resume-at needs a process for each replica, and this script runs them as threads.")
    setup, processes = side.setup, len(side.run.streams)
    first, second = workspace.new_folder("unbroken"), workspace.new_folder("resumed")

    def keep_the_files() -> None:
        if not (first / "go").exists() and len(list(first.glob("paused-*"))) >= processes:
            _copy(workspace.overlay_of(first), workspace.overlay_of(second))
            (first / "go").touch()

    workspace.progress(f"training up to the first checkpoint from step {step:,} on", None)
    unbroken = _run(workspace, setup, first, step, keep_the_files)
    if workspace.cut_short:
        return None
    if unbroken.failed or unbroken.run.notes("fault"):
        raise failure(unbroken)
    if not (first / "go").exists():
        return Restart(step, unbroken.run, None)
    workspace.progress("starting again from that checkpoint", None)
    resumed = _run(workspace, setup, second, None, lambda: None)
    return None if workspace.cut_short else Restart(step, unbroken.run, resumed.run)


def _copy(overlay: Path, copy: Path) -> None:
    try:
        overlays.copy(overlay, copy)
    except OSError as error:
        raise SamerunError(f"Cannot keep a copy of the checkpoint: {error}. Give --scratch a larger disk.") from error


def _run(workspace: Workspace, setup: Setup, folder: Path, step: int | None, tick: Callable[[], object]) -> Observed:
    record, diagnostics = folder / "record", folder / "diagnostics"
    record.mkdir()
    diagnostics.mkdir()
    recording = Recording(str(record), checking=True, diagnostics=str(diagnostics))
    job = Job(recording=recording, restart=RestartWatch(str(folder), step))
    watch = Watch(workspace.start(setup, job, folder), record, diagnostics, workspace.settings.timeout)
    wait_for([watch], lambda: workspace.must_stop() or tick())
    return read_side(setup, watch)
