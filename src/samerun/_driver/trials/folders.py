"""One stored run: its folder and its record."""

import contextlib
import itertools
import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

import msgspec

_RECORD, _CLAIM = "run.json", "claim"


class Record(msgspec.Struct, frozen=True):
    """Written last, so a run that has one is finished.

    `crash` says how it failed, if it did. `collected` is the --metric-file that was looked for outside its folder.
    `inputs` are the digests of what it read, `possible_inputs` of what it may have read, and `variables` of those that
    it inherited. Format 1 has only `inputs`, and there only the project's files.
    """

    command: str
    seconds: float
    crash: str | None
    inputs: dict[str, str]
    collected: str | None = None
    possible_inputs: dict[str, str] = {}
    variables: dict[str, str] | None = None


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
        """Each file that the run wrote, at its own absolute path below this."""
        return self.overlay / "files"

    @property
    def appended(self) -> Path:
        return self.path / "appended"

    @property
    def collected(self) -> Path:
        return self.path / "collected"

    @property
    def slurm(self) -> Path:
        return self.path / "slurm"

    def log_files(self) -> list[Path]:
        return sorted(self.logs.glob("[0-9]*.log"), key=lambda log: (len(log.name), log.name))

    def load(self) -> Record | None:
        try:
            return msgspec.convert(json.loads((self.path / _RECORD).read_bytes()), Record)
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def save(self, record: Record) -> None:
        partial = self.path / f"{_RECORD}.partial"
        partial.touch(0o600)
        with partial.open("w") as file:
            json.dump(msgspec.to_builtins(record), file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / _RECORD)

    def forget(self) -> None:
        (self.path / _RECORD).unlink(missing_ok=True)

    def make_fresh(self) -> str:
        """Returns the new attempt's claim. What an earlier one left is set aside, since someone may want it."""
        if self.path.exists():
            self.path.rename(self._free_name())
        self.out.mkdir(parents=True)
        (self.path / _CLAIM).write_text(claim := uuid.uuid4().hex)
        return claim

    def is_claimed_by(self, claim: str) -> bool:
        """A cluster's job can outlive the study that started it, and must then leave the folder to the next."""
        try:
            return (self.path / _CLAIM).read_text() == claim
        except FileNotFoundError:
            return False

    def revoke_claim(self) -> None:
        (self.path / _CLAIM).unlink(missing_ok=True)

    def start_again(self) -> None:
        """For a job that was requeued: it must not find its first attempt's checkpoints and logs."""
        if self.logs.exists():
            (aside := self._free_name()).mkdir()
            for path in list(self.path.iterdir()):
                if path not in (self.slurm, self.path / _CLAIM):
                    path.rename(aside / path.name)
            self.out.mkdir()

    def earlier_attempts(self) -> list["RunFolder"]:
        """The newest first."""
        paths = self.path.parent.glob(f"old-*-{self.path.name}")
        return [RunFolder(path) for path in sorted(paths, key=lambda path: (len(path.name), path.name), reverse=True)]

    def go_back_to(self, attempt: "RunFolder") -> None:
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(self._free_name())
        attempt.path.rename(self.path)

    def _free_name(self) -> Path:
        names = (self.path.with_name(f"old-{attempt}-{self.path.name}") for attempt in itertools.count(1))
        return next(name for name in names if not name.exists())
