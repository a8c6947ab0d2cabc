"""What stands for the state of a file, a folder or the environment, so that a change in it shows.

A key is a file's path, or a folder's with an ending: `/` for the files in it, `/*` for their names alone, and `/**`
for the data anywhere below it.
"""

import collections
import contextlib
import hashlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from samerun._core.input_log import digest

# Of a larger tree, the files nearest to its top stand for the rest.
_MOST_IN_TREE = 20_000
_NOT_DATA = re.compile(r"\.(?:pyc?|ipynb|md|log|out|err|html|lock)$|tfevents")
_CODE = re.compile(r"\.(?:py|so|dylib)\b")
# These change from one terminal, login or CI job to the next. None is a name that a script's own setting could have.
_OF_THE_SESSION = re.compile(
    r"""_|OLDPWD|PWD|SHLVL|PS\d|PROMPT_COMMAND|COLUMNS|LINES|HOSTNAME|TMPDIR|(?:WAYLAND_)?DISPLAY|XAUTHORITY|WINDOWID
    |STY|TMUX(?:_PANE)?|TERM(?:CAP|INFO|_PROGRAM.*|_SESSION_ID)?|LC_TERMINAL.*|COLOR(?:TERM|FGBG)|LS_?COLORS|BROWSER
    |GPG_TTY|KRB5CCNAME|INVOCATION_ID|JOURNAL_STREAM|MOTD_SHOWN|SYSTEMD_EXEC_PID|SESSION_MANAGER|GIT_ASKPASS
    |SECURITYSESSIONID|LaunchInstanceID|RAY_(?:ADDRESS|CLIENT_MODE|JOB_.*|RAYLET_.*)
    |(?:SSH|DBUS|VSCODE|ITERM|KITTY|KONSOLE|GNOME|VTE|WEZTERM|ALACRITTY|ZELLIJ|WSL|XPC|_?P9K|_OLD|STARSHIP|ATUIN|DIRENV
      |XDG_(?:SESSION|RUNTIME)|JPY|JUPYTERHUB|PYTEST|GITHUB|RUNNER|ACTIONS_(?:RUNTIME|ID|CACHE|RESULTS)|GITLAB|BUILDKITE
      |CI_(?:JOB|PIPELINE|COMMIT|RUNNER|CONCURRENT|MERGE|REGISTRY|REPOSITORY|DEPENDENCY)|KUBERNETES
      |SLURM|SLURMD|SRUN|SUBMITIT|PBS|LSB|PMI|PMIX)_.*""",
    re.VERBOSE,
)
# Which devices a run gets does not matter, but how many does.
_DEVICES = re.compile(r"(?:CUDA|HIP|ROCR|NVIDIA)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL")


class State(NamedTuple):
    """`newest` and `newest_code` are the last times at which a file in it was written. The future does not count."""

    digest: str
    newest: int = 0
    newest_code: int = 0


def state(key: str) -> State:
    folder, _, ending = key.rpartition("/")
    if ending not in ("", "*", "**"):
        with contextlib.suppress(OSError, ValueError):
            written = _past(os.stat(key).st_mtime_ns)  # noqa: PTH116
            return State(digest(key), written, written * bool(_CODE.search(ending)))
        return State("")
    summary, newest, newest_code = hashlib.sha256(), 0, 0
    for entry in _tree(folder) if ending == "**" else _entries(folder):
        summary.update(os.fsencode(entry.path))
        with contextlib.suppress(OSError):
            if ending != "*" and entry.is_file():
                status = entry.stat()
                summary.update(b" %d %d\n" % (status.st_size, status.st_mtime_ns))
                newest = max(newest, written := _past(status.st_mtime_ns))
                newest_code = max(newest_code, written * bool(_CODE.search(entry.name)))
    return State(summary.hexdigest()[:24], newest, newest_code)


def shown(key: str) -> str:
    return key.rstrip("*")


def inherited(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that a run could train by."""
    return {name: value for name, value in environment.items() if not _OF_THE_SESSION.fullmatch(name)}


def variable_digests(variables: Mapping[str, str], salt: str) -> dict[str, str]:
    """Salted and short, since a value may be a secret."""

    def essence(name: str, value: str) -> str:
        if _DEVICES.fullmatch(name):
            return str(sum(device not in ("", "-1") for device in value.split(",")))
        # Each shell that is started within another puts the same folders on these again.
        return os.pathsep.join(dict.fromkeys(value.split(os.pathsep))) if name.endswith("PATH") else value

    texts = {name: f"{salt} {name} {essence(name, value)}" for name, value in variables.items()}
    return {name: hashlib.sha256(os.fsencode(text)).hexdigest()[:8] for name, text in texts.items()}


def _past(moment: int) -> int:
    return moment if moment <= time.time_ns() else 0


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder or "/") as listing:
            entries = [entry for entry in listing if not entry.name.startswith((".", "__pycache__"))]
    except OSError:
        return []
    return sorted(entries, key=lambda entry: entry.name)


def _tree(top: str) -> Iterator[os.DirEntry[str]]:
    waiting, left = collections.deque([top]), _MOST_IN_TREE
    while waiting and left > 0:
        entries = _entries(waiting.popleft())[:left]
        left -= len(entries)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                waiting.append(entry.path)
            elif not _NOT_DATA.search(entry.name):
                yield entry
