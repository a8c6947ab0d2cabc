"""Whether a stored run still stands for its setup, and whether a study's runs all saw the same files."""

import re
import signal
from collections.abc import Mapping
from pathlib import Path

from samerun._driver.trials.fingerprints import shown, state, variable_digests
from samerun._driver.trials.folders import Record

_FROM_OUTSIDE = {signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM}
_SHELL_SIGNAL_BASE = 128
_ENDING = re.compile(r"(?:it|rank \d+) (?:was killed by signal (\d+)|exited with (\d+)|was stopped after (\S+) sec)")


def was_cut_short(crash: str, max_seconds: float | None) -> bool:
    """By a scheduler, a shutdown or a time limit that has since been raised. That says nothing about the setup."""
    if not (ending := _ENDING.match(crash)):
        return False
    number, code, limit = ending.groups()
    if limit:
        return max_seconds is None or float(f"{max_seconds:g}") > float(limit)
    return (int(number) if number else int(code) - _SHELL_SIGNAL_BASE) in _FROM_OUTSIDE


class Surroundings:
    """The files and variables that runs would find now. `is_remote` says that they are made on other machines."""

    def __init__(self, variables: Mapping[str, str], cwd: Path, is_remote: bool) -> None:
        self._variables, self._cwd, self._is_remote = variables, cwd, is_remote
        self._now: dict[str, str] = {}
        self._in_the_study: dict[str, str] = {}

    def variable_digests(self, home: Path, overridden: Mapping[str, str]) -> dict[str, str]:
        own = {name: value for name, value in self._variables.items() if name not in overridden}
        return variable_digests(own, salt=home.name)

    def change_since(self, record: Record, variables: Mapping[str, str]) -> str | None:
        """The first thing that is not as it was for a stored run."""
        if record.variables is not None and (differing := record.variables.items() ^ variables.items()):
            name = min(differing)[0]
            return name if name.startswith("--") else f"${name}"
        inputs = {**record.inputs, **record.possible_inputs}
        return next((shown(key) for key, content in inputs.items() if self._digest(key) != content), None)

    def change_during_the_study(self, record: Record, is_new: bool) -> str | None:
        """Call it for each run that the study takes."""
        if is_new:
            self._now.clear()
        for key, content in record.inputs.items():
            # A node may have files of its own, which look different from here although they have not changed.
            if not self._is_remote or key.startswith(f"{self._cwd}/") or self._digest(key) == content:
                self._in_the_study.setdefault(key, content)
        for key, content in self._in_the_study.items():
            if not record.inputs.get(key, content) == content == self._digest(key):
                return shown(key)
        return None

    def _digest(self, key: str) -> str:
        if key not in self._now:
            self._now[key] = state(key).digest
        return self._now[key]
