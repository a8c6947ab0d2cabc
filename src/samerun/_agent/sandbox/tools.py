"""The caches of compilers and other native tools. They hold nothing of the user's, and are written directly."""

import contextlib
import getpass
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Tool(NamedTuple):
    """A folder counts as the tool's own only if its name has `word`, since the variable may name any of the user's."""

    variable: str
    default: str
    word: str


_TOOLS = (
    Tool("TORCH_EXTENSIONS_DIR", "{cache}/torch_extensions", "extensions"),
    Tool("TORCHINDUCTOR_CACHE_DIR", "{temporary}/torchinductor_{user}", "inductor"),
    Tool("TRITON_CACHE_DIR", "{home}/.triton", "triton"),
    Tool("CUDA_CACHE_PATH", "{home}/.nv/ComputeCache", "computecache"),
    Tool("CUPY_CACHE_DIR", "{home}/.cupy/kernel_cache", "kernel_cache"),
    Tool("MIOPEN_CUSTOM_CACHE_DIR", "{home}/.cache/miopen", "miopen"),
    Tool("MIOPEN_USER_DB_PATH", "{home}/.config/miopen", "miopen"),
    Tool("FLASHINFER_WORKSPACE_BASE", "{home}/.cache/flashinfer", "flashinfer"),
    Tool("VLLM_CACHE_ROOT", "{cache}/vllm", "vllm"),
    Tool("HF_XET_CACHE", "{huggingface}/xet", "xet"),
    Tool("UV_CACHE_DIR", "{cache}/uv", "uv"),
    Tool("RAY_TMPDIR", "{temporary}/ray", "ray"),
)
_MOST_MIRRORED = 2000


def caches(env: Mapping[str, str]) -> list[Path]:
    found = []
    # Inductor keeps its headers in the default folder, whatever its variable says.
    unnamed = {name: value for name, value in env.items() if name not in {tool.variable for tool in _TOOLS}}
    for tool, folder in dict.fromkeys([*_folders(env), *_folders(unnamed)]):
        if tool.word in folder.name.lower():
            if tool.word == "inductor" and not folder.is_relative_to(Path.cwd()):
                # torch makes it anyway, and without it each trial would compile afresh.
                with contextlib.suppress(OSError):
                    folder.mkdir(exist_ok=True)
            found += [folder] if os.access(folder, os.W_OK | os.X_OK) else []
    return found


def variables(env: Mapping[str, str], writable: Sequence[str], scratch: Path) -> dict[str, str]:
    """For each tool that could not write in its folder, one in `scratch`, which also stands in for TMPDIR."""
    scratch.mkdir(exist_ok=True)
    moved = {
        # Ray keeps sockets in its folder, whose paths must be short.
        tool.variable: str(scratch.parent if tool.word == "ray" else scratch / tool.variable.lower())
        for tool, folder in _folders(env)
        if not any(map(folder.is_relative_to, writable))
    }
    if not any(map(Path(env.get("TMPDIR") or "/tmp").resolve().is_relative_to, writable)):
        moved["TMPDIR"] = str(_mirror(env.get("TMPDIR"), scratch))
    return moved


def _mirror(temporary: str | None, mirror: Path) -> Path:
    """A shell script must still find what the user has put in $TMPDIR."""
    with contextlib.suppress(OSError):
        for path in itertools.islice(Path(temporary).absolute().iterdir(), _MOST_MIRRORED) if temporary else ():
            (mirror / path.name).symlink_to(path)
    return mirror


def _folders(env: Mapping[str, str]) -> Iterator[tuple[Tool, Path]]:
    # Unlike Path's, this one does not fail for a user with no home folder, as in some containers.
    home = env.get("HOME") or os.path.expanduser("~")  # noqa: PTH111
    cache = env.get("XDG_CACHE_HOME") or f"{home}/.cache"
    places = {"home": home, "cache": cache, "temporary": env.get("TMPDIR") or "/tmp", "user": _user()}
    places["huggingface"] = env.get("HF_HOME") or f"{cache}/huggingface"
    for tool in _TOOLS:
        yield tool, Path(os.path.realpath(env.get(tool.variable) or tool.default.format(**places)))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
