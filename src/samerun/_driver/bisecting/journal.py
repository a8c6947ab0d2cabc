"""The checks that an unfinished bisection has made, kept outside the project until it ends."""

import contextlib
import fcntl
import hashlib
import os
import pickle
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import samerun
from samerun._core.errors import SamerunError
from samerun._driver.bisecting.versions import Compared
from samerun._driver.trials.fingerprints import inherited, shown, state, variable_digests


@dataclass(frozen=True)
class Entry:
    compared: Compared
    # The codes of the faults that the reference has by itself.
    standing: tuple[str, ...]
    # Whether both sides imported the package that their versions are of.
    used_the_versions: bool
    # Digests of the user's files that the runs read, and of those that they may have, by the keys of `fingerprints`.
    inputs: dict[str, str]
    possible_inputs: dict[str, str]


@dataclass
class _Contents:
    variables: dict[str, str]
    entries: dict[tuple[str, ...], Entry] = field(default_factory=dict)


def journals_folder() -> Path:
    # `Path.home` fails for a user who has none.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "samerun", "bisect")  # noqa: PTH111


class Journal:
    """For one `identity`. It starts empty, and `dropped_for` says why, if anything that its runs read has changed."""

    def __init__(self, identity: object) -> None:
        key = hashlib.sha256(os.fsencode(repr([samerun.__version__, identity]))).hexdigest()[:16]
        self._folder = journals_folder() / key
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = (self._folder / "lock").open("a")
        except OSError as error:
            raise SamerunError(
                f"Cannot keep the bisection's progress in {self._folder}: {error.strerror}. Set XDG_CACHE_HOME."
            ) from None
        try:
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._lock.close()
            raise SamerunError("The same bisection is already running. Wait for it, or stop it first.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        self._contents = _Contents(variable_digests(inherited(os.environ), salt=key))
        self.dropped_for: str | None = None
        if earlier := self._read():
            self.dropped_for = _change(earlier, self._contents.variables)
            self._contents = self._contents if self.dropped_for else earlier

    def __len__(self) -> int:
        return len(self._contents.entries)

    def get(self, key: tuple[str, ...]) -> Entry | None:
        return self._contents.entries.get(key)

    def add(self, key: tuple[str, ...], entry: Entry) -> None:
        """Raises SamerunError if the checks so far, and this one, did not all run on the same files."""
        self._contents.entries[key] = entry
        if changed := _changed(one.inputs for one in self._contents.entries.values()):
            self._contents.entries.clear()
            raise Changed(f"{changed} changed during the bisection, so its checks do not go together. Run it again.")
        # With no room for it, only a later resumption is lost.
        with contextlib.suppress(OSError):
            (self._folder / "partial").write_bytes(pickle.dumps(self._contents))
            (self._folder / "partial").replace(self._folder / "checks")

    def note_scratch(self, folder: Path) -> None:
        """And remove the one that a killed attempt has left."""
        link = self._folder / "scratch"
        with contextlib.suppress(OSError):
            if link.is_symlink():
                shutil.rmtree(link.readlink(), ignore_errors=True)
                link.unlink()
            link.symlink_to(folder)

    def close(self, *, is_finished: bool) -> None:
        (self._folder / "scratch").unlink(missing_ok=True)
        if is_finished or not self._contents.entries:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._lock.close()

    def _read(self) -> _Contents | None:
        try:
            contents: _Contents = pickle.loads((self._folder / "checks").read_bytes())
        except Exception:
            return None
        return contents


class Changed(SamerunError):
    pass


def _change(contents: _Contents, variables: dict[str, str]) -> str | None:
    if differing := contents.variables.items() ^ variables.items():
        return f"${min(differing)[0]}"
    return _changed(entry.inputs | entry.possible_inputs for entry in contents.entries.values())


def _changed(digests: Iterable[dict[str, str]]) -> str | None:
    inputs = {item for some in digests for item in some.items()}
    return next((shown(key) for key, digest in sorted(inputs) if state(key).digest != digest), None)
