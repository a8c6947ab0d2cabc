"""How many processes a command asks its launcher for. Only a launcher's own flags are read, never the script's."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from samerun._core.launch.python_target import python_target
from samerun._driver.launch.command import Command

Flags = Mapping[str, str]

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
    "deepspeed.launcher.runner": "deepspeed",
}
# Programs that run the rest of their command line, with the subcommand that does so.
_WRAPPERS = {"env": "", "nice": "", "nohup": "", "time": "", "uv": "run", "poetry": "run", "pixi": "run"}
_PROGRAM = re.compile(r"python[0-9.]*|.*\.(py|sh)")
# The flags without a value, of any launcher, that may stand just before a module or a program.
_SWITCH = re.compile(
    r"m|module|q|quiet|debug|cpu|tpu|standalone|run_path|multi_gpu|same_network|downcast_bf16|tpu_cluster|force_multi"
    r"|(no|use|enable|dynamo_use|tpu_use|fp8_use|allow|bind_cores)_\w+|virtual_local_rank|oversubscribe|tag_output"
    r"|l|label|u|unbuffered|v|verbose|exclusive|overlap|overcommit|pty"
)
_TWO_VALUES = ("mca", "gmca", "env", "genv")


def asked_processes(command: Command) -> int | None:
    """The fewest that would satisfy it. None where it names no launcher, or leaves the number to the hardware."""
    return None if command.processes else _asked(command.argv, command)


def is_launcher(argv: Sequence[str]) -> bool:
    """Of a Python with its script or module."""
    target = python_target(argv)
    name = target and (_MODULES.get(target.name) if target.is_module else Path(target.name).name)
    return name in _MODULES.values()


def _asked(argv: Sequence[str], command: Command) -> int | None:
    if not argv:
        return None
    name, rest = Path(argv[0]).name, argv[1:]
    if (target := python_target(argv)) and target.is_module:
        name, rest = _MODULES.get(target.name, ""), target.arguments
    if name == "accelerate" and list(rest[:1]) == ["launch"]:
        name, rest = "accelerate-launch", rest[1:]
    if name in _WRAPPERS:
        rest = _split(rest[1:] if _WRAPPERS[name] else rest)[1]
        return _asked(next((rest[place:] for place, word in enumerate(rest) if "=" not in word), ()), command)
    if name not in _LAUNCHERS:
        return None
    flags, launched = _split(rest)
    # One may start another, as where srun starts torchrun on each node.
    return max(filter(None, [_LAUNCHERS[name](flags, command), _asked(launched, command)]), default=None)


def _split(words: Sequence[str]) -> tuple[Flags, Sequence[str]]:
    """The leading flags, with underscores for hyphens, and the command after them."""
    flags: dict[str, str] = {}
    rest = list(words)
    while rest and rest[0].startswith("-"):
        if (word := rest.pop(0)) == "--":
            break
        name, equals, value = re.sub(r"^-(\w)(\d+)$", r"-\1=\2", word).lstrip("-").partition("=")
        name = name.replace("-", "_")
        for _ in range(0 if equals or _SWITCH.fullmatch(name) else 2 if name in _TWO_VALUES else 1):
            if rest and _may_be_a_value(rest[0]):
                value = rest.pop(0)
        flags[name] = value
    return flags, rest


def _may_be_a_value(word: str) -> bool:
    """So that a switch that is not known here does not swallow the script."""
    name = Path(word).name
    is_program = _PROGRAM.fullmatch(name) or name in (*_LAUNCHERS, "accelerate")
    return not (word.startswith("-") or is_program or (Path(word).suffix == "" and _is_executable(word)))


def _is_executable(word: str) -> bool:
    return os.sep in word and os.access(word, os.X_OK) and not Path(word).is_dir()


def _number(flags: Flags, *names: str) -> int | None:
    """Of a range, such as 1:4, the lower end."""
    found = (re.fullmatch(r"([0-9]{1,9})([:-][0-9]+)?", flags.get(name, "")) for name in names)
    return next((int(match[1]) for match in found if match), None)


def _on_nodes(flags: Flags, each: Collection[str], nodes: Collection[str]) -> int | None:
    numbers = _number(flags, *each), _number(flags, *nodes)
    return (numbers[0] or 1) * (numbers[1] or 1) if any(numbers) else None


def _torchrun(flags: Flags, command: Command) -> int | None:
    # It takes any abbreviation.
    each = [name for name in flags if name.startswith("np") and "nproc_per_node".startswith(name)]
    return _on_nodes(flags, each, ["nnodes"])


def _deepspeed(flags: Flags, command: Command) -> int | None:
    if included := flags.get("include") or flags.get("i"):
        return sum(host.count(",") + 1 for host in included.split("@"))
    return _on_nodes(flags, ["num_gpus", "num_accelerators"], ["num_nodes"])


def _mpirun(flags: Flags, command: Command) -> int | None:
    return _number(flags, "n", "np", "c", "N", "npernode", "ppn")


def _srun(flags: Flags, command: Command) -> int | None:
    return _number(flags, "n", "ntasks") or _on_nodes(flags, ["ntasks_per_node"], ["N", "nodes"])


def _accelerate(flags: Flags, command: Command) -> int | None:
    asked = _number(flags, "num_processes") or _configured(flags, command)
    return max(asked or 0, 2) if "multi_gpu" in flags else asked


def _configured(flags: Flags, command: Command) -> int | None:
    """`num_processes` in Accelerate's YAML or JSON file. With --cpu, it does not read its default one."""
    if "cpu" in flags and "config_file" not in flags:
        return None
    env = {**os.environ, **command.env}
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    try:
        file = command.cwd / (flags.get("config_file") or Path(home, "accelerate", "default_config.yaml").expanduser())
        text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
    except (OSError, RuntimeError):
        return None
    found = re.search(r"""(?:^|[{,]\s*(?="))"?num_processes"?\s*:\s*["']?([0-9]{1,9}|\{n\})""", text, re.MULTILINE)
    if found is None:
        return None
    return command.n if found[1] == "{n}" else int(found[1])


_LAUNCHERS: dict[str, Callable[[Flags, Command], int | None]] = {
    "torchrun": _torchrun,
    "accelerate-launch": _accelerate,
    "deepspeed": _deepspeed,
    "mpirun": _mpirun,
    "mpiexec": _mpirun,
    "srun": _srun,
}
