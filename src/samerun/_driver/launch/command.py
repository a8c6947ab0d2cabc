"""What to run, checked before anything starts."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job
from samerun._core.launch.python_target import PYTHON, python_target
from samerun._driver.launch.placeholders import expand, require_processes

_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.DOTALL)
_SHELL_OPERATOR = re.compile(r"(?<!\S)(&&?|\|\|?|;|<|[12&]?>>?|2>&1)(?!\S)")
_SCRIPT_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")


@dataclass(frozen=True)
class Venue:
    """Where a check runs a command for one version of the code, and what it adds there that the user did not type."""

    cwd: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    job: Job = field(default_factory=Job)
    # Folders that the job writes to, past the sandbox.
    writable: tuple[str, ...] = ()


@dataclass(frozen=True)
class Command:
    """With `processes`, samerun starts that many ranks as torchrun would. With None, the command launches itself."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict, hash=False)
    processes: int | None = None
    # What {n} stood for in a command that launches itself.
    n: int | None = field(default=None, compare=False)
    # Where only these of the ranks are started.
    ranks: tuple[int, ...] | None = None
    venue: Venue = field(default_factory=Venue, compare=False, repr=False)

    @property
    def cwd(self) -> Path:
        return self.venue.cwd or Path.cwd()

    def __str__(self) -> str:
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*assignments, shlex.join(self.argv)])


def parse_command(text: str, *, n: int | None = None, seed: int | None = None, is_here: bool = True) -> Command:
    """Split `text` as a shell would, with leading NAME=value words, and fill in its placeholders.

    Unless it `is_here`, it is meant for another revision, and the files that it names are not looked for.
    """
    words = [expand(word, n=n, seed=seed) for word in _split(text)]
    env = {}
    while words and _ASSIGNMENT.match(words[0]):
        name, _, value = words.pop(0).partition("=")
        env[name] = value
    if not words:
        raise SamerunError(f"The command {text!r} names no program to run.")
    argv = (_program(words[0], env) if is_here or os.sep not in words[0] else words[0], *words[1:])
    if is_here and (script := script_of(argv)):
        _require_script(script)
    return Command(argv, env, None, n)


def script_command(args: Sequence[str], n: int, *, seed: int | None = None, is_here: bool = True) -> Command:
    """A script, or `-m module`, and its arguments, to run as `n` ranks."""
    require_processes(n)
    argv = (sys.executable, *(expand(word, n=n, seed=seed) for word in args))
    target = python_target(argv)
    if target is None:
        found = f", not {args[0]!r}" if args and args[0] != "-m" else ""
        raise SamerunError(f"Expected a script, or -m and a module, to run{found}.")
    if not target.is_module and (is_here or _is_a_program(target.name)):
        _require_script(target.name)
    return Command(argv, {}, n)


def _split(text: str) -> list[str]:
    text = re.sub(r"\\\r?\n", "", text)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SamerunError(f"Cannot split the command {text!r}: {str(error).lower()}.") from None
    if operator := _SHELL_OPERATOR.search(_QUOTED.sub("_", text)):
        raise SamerunError(
            f"The command {text!r} holds the shell's {operator[0]!r}, but no shell runs it. "
            "Quote that word, or write sh -c '...'."
        )
    return words


def _program(name: str, env: Mapping[str, str]) -> str:
    if shutil.which(name, path=env.get("PATH")):
        return name
    if os.sep in name:
        raise SamerunError(f"The program {name!r} {'is not executable' if Path(name).exists() else 'does not exist'}.")
    if name in ("python", "python3"):
        return sys.executable
    # samerun may have been started from a virtual environment that is not activated.
    if beside := shutil.which(name, path=Path(sys.executable).parent):
        return beside
    hint = f" To run it as a script, write `python {name}`." if name.endswith(".py") else ""
    raise SamerunError(f"The program {name!r} is not on PATH.{hint}")


def script_of(argv: Sequence[str]) -> str | None:
    if target := python_target(argv):
        return None if target.is_module else target.name
    if Path(argv[0]).name in _SCRIPT_LAUNCHERS and {"-m", "--module", "--no-python", "--no_python"}.isdisjoint(argv):
        return next((word for word in argv[1:] if word.endswith(".py") and not word.startswith("-")), None)
    return None


def _is_a_program(name: str) -> bool:
    return bool(PYTHON.fullmatch(name)) or name in _SCRIPT_LAUNCHERS


def _require_script(name: str) -> None:
    path = Path(name)
    if path.is_dir() and not (path / "__main__.py").exists():
        raise SamerunError(f"{name!r} is a folder, not a script.")
    if not os.access(name, os.F_OK):
        if _is_a_program(name):
            raise SamerunError(
                f"-n takes the script itself, without {name!r}. For whole commands, use --reference and --candidate."
            )
        where = "" if path.is_absolute() else f" in {Path.cwd()}"
        raise SamerunError(f"The script {name!r} does not exist{where}.")
