"""`check --resume-at`: runs the candidate past its own checkpoint, and again from the files as they were there."""

from collections.abc import Callable
from pathlib import Path

from samerun import sandbox
from samerun.checking.failures import failure
from samerun.checking.observing import Observed, read_side
from samerun.errors import SamerunError
from samerun.record.run import Restart
from samerun.staging.watching import Watch, wait_for
from samerun.staging.workspace import Setup, Workspace


def restart(workspace: Workspace, side: Observed) -> Restart | None:
    """One run both writes the checkpoint and goes on unbroken, so even a script with no seed can be compared."""
    step = workspace.settings.resume_at
    if step is None or side.failed:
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
    if unbroken.failed or unbroken.run.notes("fault"):
        raise failure(unbroken)
    if not (first / "go").exists():
        return Restart(step, unbroken.run, None)
    workspace.progress("starting again from that checkpoint", None)
    return Restart(step, unbroken.run, _run(workspace, setup, second, None, lambda: None).run)


def _copy(overlay: Path, copy: Path) -> None:
    try:
        sandbox.copy(overlay, copy)
    except OSError as error:
        raise SamerunError(f"Cannot keep a copy of the checkpoint: {error}. Give --scratch a larger disk.") from error


def _run(workspace: Workspace, setup: Setup, folder: Path, step: int | None, tick: Callable[[], None]) -> Observed:
    record, diagnostics = folder / "record", folder / "diagnostics"
    record.mkdir()
    diagnostics.mkdir()
    job = {
        "samerun.probe": {"folder": str(record), "checking": True, "diagnostics": str(diagnostics)},
        "samerun.restart": {"folder": str(folder), "step": step},
    }
    watch = Watch(workspace.start(setup, job, folder), record, diagnostics, workspace.settings.timeout)  # type: ignore[arg-type]
    wait_for([watch], tick)
    return read_side(setup, watch)
