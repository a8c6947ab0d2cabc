"""Which script or module a command runs."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

PYTHON = re.compile(r"python[0-9.]*")


class PythonTarget(NamedTuple):
    """What `python script.py ARGS` or `python -m module ARGS` runs."""

    name: str
    is_module: bool
    arguments: Sequence[str]


def python_target(argv: Sequence[str]) -> PythonTarget | None:
    """None unless `argv` is Python running a script or a module, with no option but -u."""
    if argv[0] != sys.executable and not PYTHON.fullmatch(Path(argv[0]).name):
        return None
    rest = argv[2:] if list(argv[1:2]) == ["-u"] else argv[1:]
    if len(rest) >= 2 and rest[0] == "-m":
        return PythonTarget(rest[1], True, rest[2:])
    if rest and not rest[0].startswith("-"):
        return PythonTarget(rest[0], False, rest[1:])
    return None


def is_spawned(argv: Sequence[str]) -> bool:
    """Whether `multiprocessing` has started it. That passes on -B, which a variable may have set."""
    return [word for word in argv[1:-2] if word != "-B"] == ["-c"] and argv[-1] == "--multiprocessing-fork"
