"""Records what the process runs on: versions, commits, the frameworks' settings and torch's numerical switches."""

import contextlib
import os
import platform
import re
import subprocess
import sys
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from samerun._agent import distributions, frameworks
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import steps
from samerun._agent.recorder import setting_values
from samerun._agent.recorder.recording import guarded, recorder
from samerun._agent.user_code import is_installed, is_standard_library, is_users_file
from samerun._core.record import schema
from samerun._core.record.layout import pack

_GIT_SECONDS = 2
_MOST_CHECKOUTS = 4
_MOST_USERS_PACKAGES = 64
_OWN = Path(__file__).parents[2]
_SWITCHES = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "mkldnn.enabled",
    "mkldnn.deterministic",
    "cuda.matmul.allow_fp16_accumulation",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.flash_sdp_enabled",
    "cuda.mem_efficient_sdp_enabled",
    "cuda.math_sdp_enabled",
    "cuda.cudnn_sdp_enabled",
)

# The last of each kind that was built.
_holders: dict[type, weakref.ref[Any]] = {}


class _Written:
    done = False


@guarded
def write() -> None:
    """Once, at the first step, when all is resolved. One process on each node speaks for the others."""
    written = recorder().state(_Written)
    if written.done:
        return
    written.done = True
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    if rank and os.environ.get("LOCAL_RANK") != "0":
        return
    # This only describes the run, so whatever cannot be read is left out, and the recording goes on.
    event = schema.Setup(platform.python_version())
    for fill in (_packages, _code, _settings, _switches):
        with contextlib.suppress(Exception):
            fill(event)
    recorder().add(event)


def _modules() -> Iterator[tuple[str, Path]]:
    for name, module in list(sys.modules.items()):
        if (
            "." not in name
            and name != "__mp_main__"
            and (file := distributions.file_of(module))
            and not is_standard_library(str(file))
        ):
            yield name, file


def _packages(event: schema.Setup) -> None:
    found = (distributions.of_package(name) for name, _ in _modules() if name != "samerun" and name[:2] != "__")
    event.packages = dict(sorted(filter(None, found)))
    event.installed = pack(sorted(zlib.crc32(name.encode()) for name in distributions.installed()))


def _code(event: schema.Setup) -> None:
    own = {name: file for name, file in _modules() if not is_installed(str(file)) and _OWN not in file.parents}
    event.arguments = setting_values.digest_of_arguments(sys.argv[1:])
    event.code = _digests(sorted(own.keys() | {"__main__"}, key=lambda name: name != "__main__")[:_MOST_USERS_PACKAGES])
    main = (_checkout(own["__main__"].parent) if "__main__" in own else None) or _checkout(Path.cwd())
    checkouts = {main: ""} if main else {}
    for name, file in sorted(own.items()):
        if len(checkouts) < _MOST_CHECKOUTS and (folder := _checkout(file.parent)):
            checkouts.setdefault(folder, name)
    event.commits = {name: commit for folder, name in checkouts.items() if (commit := _commit(folder))}


def _digests(packages: list[str]) -> dict[str, int]:
    """Of the source that each of the user's packages has loaded."""
    digests: dict[str, int] = {}
    for name, module in sorted(sys.modules.copy().items()):
        package = name.partition(".")[0]
        if package in packages and (file := distributions.file_of(module)) and file.suffix == ".py":
            with contextlib.suppress(OSError):
                if is_users_file(str(file), name) and file.is_file():
                    digests[package] = zlib.crc32(file.read_bytes(), digests.get(package, 0))
    return digests


def _checkout(folder: Path) -> Path | None:
    return next((parent for parent in (folder, *folder.parents) if os.path.exists(parent / ".git")), None)  # noqa: PTH110


def _commit(folder: Path) -> str:
    """Untracked files do not count, since a run's own outputs are among them."""
    commit = _git(folder, "rev-parse", "HEAD") or ""
    if not re.fullmatch("[0-9a-f]+", commit):
        return ""
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no", "--ignore-submodules=dirty")
    return commit[:12] + (schema.DIRTY if changes else "")


def _git(folder: Path, *arguments: str) -> str | None:
    # A hook's GIT_DIR would point elsewhere, and `status` must not take the lock of the user's index.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    try:
        return subprocess.run(
            ["git", "-C", str(folder), *arguments],
            env={**env, "GIT_OPTIONAL_LOCKS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_GIT_SECONDS,
            check=True,
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _settings(event: schema.Setup) -> None:
    holders = [holder for reference in _holders.values() if (holder := reference()) is not None]
    frames: list[FrameType] = [sys._getframe()]
    while frames[-1].f_back is not None:
        frames.append(frames[-1].f_back)
    for framework in frameworks.ALL:
        with contextlib.suppress(Exception):
            for group, values in framework.settings(frames, holders).items():
                event.settings[group] = setting_values.shareable(values)


def _switches(event: schema.Setup) -> None:
    values: dict[str, Any] = {
        "default_dtype": torch.get_default_dtype(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }
    for path in _SWITCHES:
        with contextlib.suppress(AttributeError, RuntimeError):
            value: Any = torch.backends
            for name in path.split("."):
                value = getattr(value, name)
            values[f"backends.{path}"] = value() if callable(value) else value
    backends: Any = torch.backends
    # From 2.9 on, reading the old flags may warn or raise. Either way they go under the new names.
    if hasattr(backends, "fp32_precision"):
        precisions = [one.fp32_precision for one in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)]
    else:
        precisions = ["tf32" if one.allow_tf32 else "ieee" for one in (backends.cuda.matmul, backends.cudnn)]
    for name, precision in zip(("cuda.matmul", "cudnn.conv", "mkldnn.matmul"), precisions, strict=False):
        values[f"backends.{name}.fp32_precision"] = "ieee" if precision == "none" else precision
    event.settings[schema.TORCH] = setting_values.shareable(values)


def _build(call: Call, holder: Any, /, *args: Any, **kwargs: Any) -> None:
    call(holder, *args, **kwargs)
    _holders[type(holder)] = weakref.ref(holder)


def _first_step(optimizer: Any) -> None:
    write()


def install() -> None:
    steps.gradients_ready.connect(_first_step)
    for target in frameworks.every(lambda one: one.holding_settings):
        intercept(target, Layer.DESCRIPTION, _build)
