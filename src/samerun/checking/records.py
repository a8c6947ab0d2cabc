"""`record` and `report`: observe a run where it lives, and judge its record anywhere."""

import sys
from collections.abc import Sequence
from pathlib import Path

from samerun.accepting import apply_accepted
from samerun.checking.hiding import without_secrets
from samerun.checking.results import conclude
from samerun.errors import SamerunError
from samerun.evidence.endings import first_failure, whereabouts
from samerun.findings import Result
from samerun.launch import Command, run_attached
from samerun.record.reader import read_run, read_status, record_files
from samerun.record.run import Run, Runs
from samerun.secrets import Secrets
from samerun.settings import Settings


def record(command: Command, folder: Path) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SamerunError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    before = set(record_files(folder))
    # Nodes that share a disk write to one folder at once, so only a run that has ended is in the way.
    if any((status := read_status(path)) and status.ended for path in before):
        raise SamerunError(f"{folder} already holds a record. Give each run a folder of its own.")
    exit_code = run_attached(command, {"samerun.probe": {"folder": str(folder.absolute())}})
    if not set(record_files(folder)) - before:
        print(f"samerun: no PyTorch training was seen, so {folder} holds no record of this command", file=sys.stderr)
    return exit_code


def report(folders: Sequence[Path], settings: Settings) -> Result:
    *reference, candidate = map(_read, folders)
    candidate.is_compared = bool(reference)
    result = conclude(Runs(candidate, reference[0] if reference else None))
    return without_secrets(apply_accepted(result, settings.accept), Secrets())


def _read(folder: Path) -> Run:
    run = read_run(folder)
    if not run.trained:
        failed = first_failure(run)
        why = f": rank {failed.rank} {whereabouts(failed)}" if failed else ""
        raise SamerunError(f"The record in {folder} holds no optimizer step{why}.")
    return run
