"""`record` and `report`: observe a run where it lives, and judge its record anywhere."""

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._core.jobs import Job, Recording
from samerun._core.messages import say
from samerun._core.secrets import Secrets
from samerun._driver.accepting import apply_accepted
from samerun._driver.checking.redaction import without_secrets
from samerun._driver.checking.results import conclude
from samerun._driver.evidence.endings import first_failure, whereabouts
from samerun._driver.launch import Command, run_attached
from samerun._driver.records.reader import read_run, record_files
from samerun._driver.records.run import Run, Runs
from samerun._driver.settings import Settings


def record(command: Command, folder: Path) -> int:
    """What the folder already holds stays, since a requeued job comes back with the same one."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        # A mistyped path is worth stopping for. A full disk is not: the recorder says so, and training goes on.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise SamerunError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    before = set(record_files(folder))
    exit_code = run_attached(command, Job(recording=Recording(str(folder.absolute()), os.urandom(4).hex())))
    if not set(record_files(folder)) - before:
        say(f"no PyTorch training was seen, so {folder} holds no record of this command")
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
