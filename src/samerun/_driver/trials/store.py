"""Finished runs on disk: a folder for each setup, and in it one for each seed. Only their user can read them."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
from pathlib import Path
from typing import IO

import samerun
from samerun._core.errors import SamerunError
from samerun._driver.trials.dependencies import named_sources
from samerun._driver.trials.folders import RunFolder
from samerun._driver.trials.privacy import Hider, is_sealed, seal
from samerun._driver.trials.setups import Setup

__all__ = ["DEFAULT_FOLDER", "RunFolder", "Store"]

DEFAULT_FOLDER = Path(".samerun/trials")

# Part of a folder's key. Change it only if the same command would no longer make the same run. A setup with a job,
# such as a remedy, runs samerun's own code, and so is stored under the present version.
_RUNS_AS_IN = "0.1.0"
_SETUP_FOLDER = re.compile(r"[\w-]+-[0-9a-f]{12}")


class Store:
    """One study at a time may use a setup's folder. `close` lets go of those in use."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._locks: dict[Path, IO[str]] = {}

    def folder(self, setup: Setup, cwd: Path, variant: object = None) -> Path:
        """Another command, job, script or `variant` gets another folder, and going back finds the old one."""
        command, templates = setup.at(1), setup.configuration(1)
        texts = {path: content.decode(errors="surrogateescape") for path, content in templates.items()}
        job = setup.job.parts()
        identity = [command.argv, command.env, command.processes, job, setup.is_reseeded, variant]
        identity += [texts, str(cwd), named_sources(command, cwd), setup.name]
        identity += [samerun.__version__ if job else _RUNS_AS_IN]
        key = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:12]
        folder = self.root / f"{re.sub(r'[^A-Za-z0-9_]+', '-', setup.name)[:60]}-{key}"
        if folder not in self._locks:
            try:
                self._open(folder, setup.name, [str(command), *texts.values()])
            except OSError as error:
                raise SamerunError(f"cannot store runs in {self.root}: {error.strerror}. Use --store.") from None
        return folder

    def close(self) -> None:
        while self._locks:
            self._locks.popitem()[1].close()

    def _open(self, folder: Path, name: str, texts: list[str]) -> None:
        if not self.root.exists():
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            (self.root / ".gitignore").write_text("*\n")
        folder.mkdir(0o700, exist_ok=True)
        if (lock := _lock(folder)) is None:
            raise SamerunError(
                f"another study is running the same {name} in {folder}. Wait for it, or use another --store."
            )
        self._locks[folder] = lock
        _make_private(folder, texts)
        _forget_if_all_crashed(folder)
        if len(self._locks) == 1:
            self._make_the_rest_private(texts)

    def _make_the_rest_private(self, texts: list[str]) -> None:
        """--store may name a folder that also holds other things, or other users' runs. Those are left alone."""
        visible = [path for path in self.root.iterdir() if not path.name.startswith(".")]
        ours = [path for path in visible if _SETUP_FOLDER.fullmatch(path.name) and path.stat().st_uid == os.getuid()]
        for folder in ours:
            with contextlib.suppress(OSError):
                if folder not in self._locks and (folder / "lock").exists() and (lock := _lock(folder)):
                    with lock:
                        _make_private(folder, texts)
        with contextlib.suppress(OSError):
            if ours == visible and (self.root / ".gitignore").read_text() == "*\n":
                self.root.chmod(0o700)
                (self.root / ".gitignore").chmod(0o600)


def _lock(folder: Path) -> IO[str] | None:
    lock = (folder / "lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    except OSError:
        pass  # Some cluster file systems have no locks.
    return lock


def _make_private(folder: Path, texts: list[str]) -> None:
    """For the runs of format 1, and those of a study that was killed."""
    # Some file systems have no permissions.
    with contextlib.suppress(PermissionError):
        folder.chmod(0o700)
        (folder / "lock").chmod(0o600)
    if runs := [run for run in map(RunFolder, (*folder.glob("seed-*"), *folder.glob("old-*"))) if not is_sealed(run)]:
        commands = [record.command for record in map(RunFolder.load, runs) if record]
        templates = [path.read_bytes() for run in runs for path in run.path.glob("template-*")]
        hider = Hider([*texts, *commands], templates)
        for run in runs:
            seal(run, hider)


def _forget_if_all_crashed(folder: Path) -> None:
    """If no run of a setup ever finished, the cause was hardly the seed, and may since have been put right."""
    runs = [RunFolder(path) for path in folder.glob("seed-*")]
    if all(record is None or record.crash for record in map(RunFolder.load, runs)):
        for run in runs:
            run.forget()
