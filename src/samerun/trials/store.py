"""Finished runs on disk: a folder for each setup, and in it one for each seed."""

import fcntl
import hashlib
import itertools
import json
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

import samerun
from samerun.errors import SamerunError
from samerun.launch import Command
from samerun.trials.setups import Setup
from samerun.trials.watch import digest

DEFAULT_FOLDER = Path(".samerun/trials")

_RECORD = "run.json"
# A command's other words may name its outputs. What a Python process reads is found by watching it.
_SOURCES = (
    ".py",
    ".ipynb",
    ".sh",
    ".bash",
    ".r",
    ".jl",
    ".lua",
    ".js",
    ".yaml",
    ".yml",
    ".toml",
    ".ini",
    ".cfg",
    ".gin",
)


class Record(msgspec.Struct, frozen=True):
    """Written last, so a run that has one is finished.

    `crash` says how it failed, if it did. `inputs` are the digests of the files that it depended on.
    `collected` is the --metric-file that was looked for outside its folder.
    """

    command: str
    seconds: float
    crash: str | None
    inputs: dict[str, str]
    collected: str | None = None

    def changed_inputs(self) -> list[str]:
        return [path for path, content in self.inputs.items() if digest(path) != content]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def out(self) -> Path:
        """What `{out}` stands for."""
        return self.path / "out"

    @property
    def overlay(self) -> Path:
        return self.path / "overlay"

    @property
    def redirected(self) -> Path:
        """Each file that a Python process wrote, at its own absolute path below this."""
        return self.overlay / "files"

    @property
    def appended(self) -> Path:
        return self.path / "appended"

    @property
    def collected(self) -> Path:
        return self.path / "collected"

    def log_files(self) -> list[Path]:
        return sorted(self.logs.glob("*.log"), key=lambda log: (len(log.name), log.name))

    def load(self) -> Record | None:
        try:
            return msgspec.convert(json.loads((self.path / _RECORD).read_bytes()), Record)
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def save(self, record: Record) -> None:
        partial = self.path / f"{_RECORD}.partial"
        with partial.open("w") as file:
            json.dump(msgspec.to_builtins(record), file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / _RECORD)

    def forget(self) -> None:
        (self.path / _RECORD).unlink(missing_ok=True)

    def make_fresh(self) -> None:
        """What an earlier attempt left is set aside, since it may hold a log or checkpoint that someone wants."""
        if self.path.exists():
            names = (self.path.with_name(f"old-{attempt}-{self.path.name}") for attempt in itertools.count(1))
            self.path.rename(next(name for name in names if not name.exists()))
        self.out.mkdir(parents=True)


class Store:
    """One study at a time may use a setup's folder. `close` lets go of those in use."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._locks: dict[Path, IO[str]] = {}

    def folder(self, setup: Setup, cwd: Path, variant: object = None) -> Path:
        """Another command, job, script or `variant` gets another folder, and going back finds the old one."""
        command = setup.at(1)
        identity = [command.argv, command.env, command.processes, setup.job, setup.is_reseeded, variant]
        templates = {path: content.decode(errors="surrogateescape") for path, content in setup.configuration(1).items()}
        identity += [templates, str(cwd), named_sources(command, cwd), setup.name, samerun.__version__]
        key = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:12]
        folder = self.root / f"{re.sub(r'[^A-Za-z0-9_]+', '-', setup.name)[:60]}-{key}"
        if folder not in self._locks:
            self._locks[folder] = self._lock(folder, setup)
            _forget_if_all_crashed(folder)
        return folder

    def close(self) -> None:
        while self._locks:
            self._locks.popitem()[1].close()

    def _lock(self, folder: Path, setup: Setup) -> IO[str]:
        try:
            if not self.root.exists():
                self.root.mkdir(parents=True, exist_ok=True)
                (self.root / ".gitignore").write_text("*\n")
            folder.mkdir(exist_ok=True)
            lock = (folder / "lock").open("w")
        except OSError as error:
            raise SamerunError(f"cannot store runs in {self.root}: {error.strerror}. Use --store.") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise SamerunError(
                f"another study is running the same {setup.name} in {folder}. Wait for it, or use another --store."
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        return lock


def _forget_if_all_crashed(folder: Path) -> None:
    """If no run of a setup ever finished, the cause was hardly the seed, and may since have been put right."""
    runs = [RunFolder(path) for path in folder.glob("seed-*")]
    if all(record is None or record.crash for record in map(RunFolder.load, runs)):
        for run in runs:
            run.forget()


def named_sources(command: Command, cwd: Path) -> dict[str, str]:
    """Digests of the scripts and configuration files that a command names, inside `sh -c '...'` too."""
    words = [*command.argv, *command.env.values()]
    for word in command.argv:
        try:
            words += shlex.split(word)
        except ValueError:
            continue
    found = {}
    for name in {part for word in words for part in (word, word.partition("=")[2]) if part}:
        path = cwd / name
        is_own_program = name.startswith(("./", "../")) and os.access(path, os.X_OK)
        if (path.suffix.lower() in _SOURCES or is_own_program) and (content := digest(str(path))):
            found[os.path.abspath(path)] = content  # noqa: PTH100
    return found
