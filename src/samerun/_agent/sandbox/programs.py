"""Where no kernel stands behind the overlay, start only Python and programs that are known to change nothing."""

import errno
import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from samerun._agent.sandbox.trust import refusal

_PYTHON = re.compile(r"python[0-9.]*")
# With these, Python starts without samerun.
_ISOLATING = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
_READERS = {
    *("amd-smi", "cat", "cd", "date", "df", "du", "echo", "false", "file", "free", "getconf", "grep", "head"),
    *("hostname", "id", "ls", "lscpu", "lspci", "nproc", "nvidia-smi", "ps", "pwd", "rocm-smi", "rocminfo", "sleep"),
    *("tail", "true", "uname", "wc", "which", "whoami"),
}
_READING_GIT = {"cat-file", "describe", "diff", "log", "ls-files", "rev-parse", "show", "status", "version"}
# They run the rest of their command line.
_WRAPPERS = {"env", "mpiexec", "mpirun", "nice", "nohup", "numactl", "pixi", "poetry", "srun", "taskset", "time", "uv"}
_SHELLS = {"sh", "bash", "dash", "zsh"}
_HARMLESS_REDIRECTION = re.compile(r"[12&]?>\s*(/dev/null|&[12])")
# The compilers and services that these start write only to caches and temporary folders.
_LIBRARIES = (
    *("ctypes.util", "deepspeed.ops", "matplotlib.font_manager", "platform", "ray._private", "torch._inductor"),
    *("torch.utils.collect_env", "torch.utils.cpp_extension", "triton", "uuid"),
)


def install(trusted: Collection[str]) -> None:
    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in ("os.system", "subprocess.Popen", "os.exec", "os.posix_spawn") and not _is_for_a_library():
            argv = ["sh", "-c", args[0]] if event == "os.system" else [args[0], *list(args[1])[1:]]
            require_harmless(list(map(os.fsdecode, argv)), trusted)

    sys.addaudithook(hook)


def require_harmless(argv: Sequence[str], trusted: Collection[str]) -> None:
    if name := _harmful(argv, trusted):
        if os.sep not in argv[0] and not shutil.which(argv[0]):
            # Libraries try programs that may not be installed, and expect this.
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), argv[0])
        raise PermissionError(errno.EACCES, refusal("the program", name))


def _harmful(argv: Sequence[str], trusted: Collection[str]) -> str | None:
    name, rest = Path(argv[0]).name, argv[1:]
    if name in trusted or name in _READERS or list(rest) == ["--version"]:
        return None
    if name == "git":
        return None if _READING_GIT.intersection(rest[2:3] if "-C" in rest[:1] else rest[:1]) else name
    if _PYTHON.fullmatch(name) or argv[0] == sys.executable:
        options = itertools.takewhile(lambda word: word.startswith("-"), rest)
        return name if any(map(_ISOLATING.fullmatch, options)) else None
    if name in _SHELLS and len(rest) == 2 and rest[0] == "-c":
        commands = _commands(rest[1])
        return name if commands is None else next(filter(None, (_harmful(one, trusted) for one in commands)), None)
    if name in _WRAPPERS and not any(word == "-i" or word.startswith("PYTHONPATH") for word in rest):
        # The first word that is a program is taken for the one that it runs.
        place = next((place for place, word in enumerate(rest) if shutil.which(word) or word == "python"), None)
        return name if place is None else _harmful(rest[place:], trusted)
    return None if _is_python_script(argv[0]) else name


def _commands(line: str) -> list[list[str]] | None:
    """None unless it is only plain commands, one after the other or piped."""
    line = _HARMLESS_REDIRECTION.sub(" ", line)
    if any(mark in line for mark in ("`", "$(", "\n", "PYTHONPATH=")):
        return None
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split, words.commenters = True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in words:
            if word in ("|", "||", "&&", ";", "&"):
                commands.append([])
            elif word and not word.strip(words.punctuation_chars):
                return None
            elif commands[-1] or not re.match(r"\w+=", word):
                commands[-1].append(word)
    except ValueError:
        return None
    return list(filter(None, commands))


def _is_python_script(program: str) -> bool:
    """Such as torchrun."""
    if (path := shutil.which(program)) is None:
        return False
    with Path(path).open("rb") as file:
        start = file.read(512).splitlines() or [b""]
    # pip writes a line for the shell first where the interpreter's path is long.
    line = start[1] if start[0] == b"#!/bin/sh" and start[1:] and start[1].startswith(b"'''exec'") else start[0]
    words = os.fsdecode(line).replace('"', " ").split()
    is_python = any(_PYTHON.fullmatch(Path(word).name) for word in words)
    return start[0].startswith(b"#!") and is_python and not any(map(_ISOLATING.fullmatch, words))


def _is_for_a_library() -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(("os.", "samerun.", "subprocess.")):
            return module.startswith(tuple(f"{library}." for library in _LIBRARIES))
        frame = frame.f_back
    return False
