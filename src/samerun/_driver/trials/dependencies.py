"""What a run depended on, gathered where it ran, so that it is not used again once any of that has changed.

Python's own reads are seen by `watch`. What native code and other programs read is found in two ways: the paths that
the command, its scripts and its configuration name, and the files that its processes have mapped into memory.
"""

import contextlib
import itertools
import os
import re
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from samerun._core.input_log import changed_since, digest, is_incidental, read_inputs, read_lines
from samerun._core.jobs import InputLog
from samerun._driver.launch import Command, Running
from samerun._driver.trials.fingerprints import State, shown, state, variable_digests
from samerun._driver.trials.folders import Record, RunFolder

_SHELLS = (".sh", ".bash")
_SOURCES = (*_SHELLS, ".py", ".ipynb", ".r", ".jl", ".lua", ".js", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_LARGEST_SOURCE, _MOST_WORDS = 500_000, 50_000
_QUOTED = re.compile(r"""["']([\w./~$@+= -]{2,300})(?=["'{%*])""")
_WORD = re.compile(r"[\w./~$@+-]{2,300}")
_FILE_NAME = re.compile(r"\w\.[A-Za-z]\w{1,11}\Z")
_REDIRECTION = re.compile(r">[ >]*[^\s;&|]+")
_MAPPED = re.compile(r" (/[^\n]*)")
_FIRST_LOOK_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 5.0
# A cluster's nodes each have their own, and the machine that judges the runs has others.
_SYSTEM = ("/usr/", "/lib", "/bin/", "/sbin/")
_WHILE_IT_RAN = "changed while it ran"

_FROM_OUTSIDE = {signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM}
_SHELL_SIGNAL_BASE = 128
_ENDING = re.compile(r"(?:it|rank \d+) (?:was killed by signal (\d+)|exited with (\d+)|was stopped after (\S+) sec)")


def named_sources(command: Command, cwd: Path) -> dict[str, str]:
    """Digests of the scripts and configuration files that a command names, inside `sh -c '...'` too."""
    found = {}
    for name in _words(command):
        path = cwd / name
        is_own_program = name.startswith(("./", "../")) and os.access(path, os.X_OK)
        if (path.suffix.lower() in _SOURCES or is_own_program) and (content := digest(str(path))):
            found[os.path.abspath(path)] = content  # noqa: PTH100
    return found


class Observer:
    """Made just before a run starts. `in_place` says that what the run writes is not redirected."""

    def __init__(self, command: Command, cwd: Path, folder: RunFolder, store: Path, in_place: bool) -> None:
        self._command, self._cwd, self._folder, self._store, self._in_place = command, cwd, folder, store, in_place
        self._log, self._notes = folder.path / "inputs.jsonl", folder.path / "notes.jsonl"
        self._sources = named_sources(command, cwd)
        # Files are stamped by a clock that may lag by a tick, and the command takes longer than that to start.
        self._started = time.time_ns() - 5_000_000
        home = os.path.expanduser("~")  # noqa: PTH111 (Path's fails for a user with no home)
        self._shared = {*map(Path, (home, tempfile.gettempdir(), "/tmp", "/dev/shm")), *cwd.parents}
        self._mapped: set[str] = set()
        self._pause = _FIRST_LOOK_SECONDS
        self._next_look = time.monotonic() + self._pause

    def input_log(self, port: int | None) -> InputLog:
        return InputLog(str(self._log), str(self._notes), (str(self._store),), self._started, port)

    def look(self, running: Running) -> None:
        """Call it often. It looks less and less often."""
        if time.monotonic() < self._next_look:
            return
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        self._next_look = time.monotonic() + self._pause
        for pid in running.pids():
            with contextlib.suppress(OSError):
                self._mapped.update(_MAPPED.findall(os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())))

    def dependencies(self, templates: Mapping[str, bytes], is_remote: bool) -> tuple[dict[str, str], dict[str, str]]:
        """What the run surely read, and what it may have, as digests by the keys of `fingerprints`."""
        lines, notes = list(read_lines(self._log)), set(read_lines(self._notes))
        written = {path for path, content in lines if content is None}
        read = {path: content for path, content in read_inputs(self._log).items() if self._is_the_user_s(path, content)}
        sure = {key: content for key, content in (read | self._sources).items() if key not in templates}
        sure |= self._whole_folders(notes)
        # Such as a checkpoint that the run would resume from, and then replace.
        touched = {path for path, content in lines if content} | set(self._noted(notes))
        guessed = self._mapped | set(self._named([*sure, *touched], templates.values()))
        absent = {key for key, kind in notes if kind == "absent"} | guessed - self._mapped
        possible = {}
        for key in (touched | guessed) - sure.keys() - templates.keys():
            if not self._counts(key) or (is_remote and key.startswith(_SYSTEM)):
                continue
            now, is_guess = state(key), key not in touched
            # What changed during the run is its output, unless that is redirected: then it is a download or a cache.
            is_output = self._has_changed(key, now) and (self._in_place or is_guess)
            is_own = key in written or self._is_redirected(key)
            if not is_output and not (is_own and (is_guess or not now.digest)) and (now.digest or key in absent):
                possible[key] = now.digest
        for file in (self._log, self._notes):
            file.unlink(missing_ok=True)
        return sure, possible

    def _whole_folders(self, notes: set[tuple[str, str]]) -> dict[str, str]:
        """A folder that took new files during the run is also a cache. A library that took new code was replaced."""
        found = {}
        for key, kind in notes:
            if kind in ("library", "folder") and not self._is_everyone_s(Path(key)):
                now = state(key)
                if now.newest < self._started:
                    found[key] = now.digest
                elif kind == "library" and now.newest_code >= self._started:
                    found[key] = _WHILE_IT_RAN
        return found

    def _noted(self, notes: set[tuple[str, str]]) -> Iterator[str]:
        for key, kind in notes:
            if not self._is_everyone_s(Path(key)):
                # The project's folder also holds the report, and logs that grow.
                yield key + "*" * (kind == "listed" and Path(key) == self._cwd)

    def _is_the_user_s(self, path: str, content: str) -> bool:
        """And not one that native code made for the run, in its overlay or for a moment."""
        now = digest(path)
        return now == content or (bool(now) and not self._is_redirected(path))

    def _is_redirected(self, path: str) -> bool:
        return os.path.lexists(self._folder.redirected / os.path.realpath(path).lstrip("/"))

    def _has_changed(self, key: str, now: State) -> bool:
        return now.newest >= self._started or changed_since(key.rstrip("*"), self._started)

    def _counts(self, key: str) -> bool:
        return not (key.startswith((f"{self._store}/", "/dev/")) or is_incidental(key))

    def _is_everyone_s(self, folder: Path) -> bool:
        return folder in self._shared

    def _named(self, used: list[str], templates: Iterable[bytes]) -> Iterator[str]:
        variables = {**os.environ, **self._command.env}
        program = shutil.which(self._command.argv[0], path=variables.get("PATH"))
        words = itertools.chain(
            [program] if program else [],
            _words(self._command),
            (word for content in templates for word in _WORD.findall(os.fsdecode(content.replace(b"\0", b"")))),
            (word for path in used for word in _words_in(path, variables)),
        )
        for word in itertools.islice(dict.fromkeys(words), _MOST_WORDS):
            name = os.path.expanduser(os.path.expandvars(variables.get(word, word)))  # noqa: PTH111
            path = os.path.normpath(self._cwd / name)
            if os.path.isdir(path):  # noqa: PTH112 (pathlib raises on a word that is too long for a path)
                holds_the_run = Path(path) == self._cwd or self._store.is_relative_to(path)
                is_for_output = self._is_redirected(path) and not any(key.startswith(f"{path}/") for key in used)
                if not (holds_the_run or is_for_output or self._is_everyone_s(Path(path))):
                    yield f"{path}/**"
            elif os.path.isfile(path) or _FILE_NAME.search(name):  # noqa: PTH113
                yield path


def _words(command: Command) -> set[str]:
    words = [*command.argv, *command.env.values()]
    for word in command.argv:
        with contextlib.suppress(ValueError):
            words += shlex.split(word)
    return {part for word in words for part in (word, word.partition("=")[2]) if part}


def _words_in(path: str, variables: Mapping[str, str]) -> list[str]:
    """Those that could be paths. A shell script's also stand for programs."""
    file = Path(path)
    if file.suffix.lower() not in (*_SOURCES, ".json") or "-packages/" in path:
        return []
    try:
        if file.stat().st_size > _LARGEST_SOURCE:
            return []
        text = os.fsdecode(file.read_bytes().replace(b"\0", b""))
    except OSError:
        return []
    if file.suffix in (".py", ".ipynb", ".json"):
        return _QUOTED.findall(text)
    text = re.sub(r"\$\{(\w+)\}", r"$\1", _REDIRECTION.sub("", text) if file.suffix in _SHELLS else text)
    words = _WORD.findall(text) + _QUOTED.findall(text)
    programs = (shutil.which(word, path=variables.get("PATH")) for word in set(words) if file.suffix in _SHELLS)
    return [*words, *filter(None, programs)]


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
