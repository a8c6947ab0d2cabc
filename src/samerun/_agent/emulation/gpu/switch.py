"""Whether the stand-in is on, and who is asking."""

import functools
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from samerun._agent import user_code
from samerun._agent.hooks import intercept
from samerun._core.errors import SamerunError
from samerun._core.jobs import StandIn

# Neither changes while the script runs.
on = False
gpus = 1
# The real GPUs.
present = 0

# Run at each request, for what a thread has to set up for itself.
at_request: list[Callable[[], None]] = []
find_generator: Callable[[Sequence[Any], Mapping[str, Any]], Any] = lambda args, kwargs: None  # noqa: E731

_marker: Path | None = None
inquiry: Path | None = None


def configure(job: StandIn) -> None:
    global on, gpus, _marker, inquiry
    on, gpus = job.on, job.gpus
    # The script may change its working folder.
    _marker, inquiry = (Path(file).absolute() if file else None for file in (job.marker, job.inquiry))


def count() -> int:
    """How many GPUs the script sees. It may narrow them down as it would real ones."""
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return min(gpus, len(visible)) if visible and not present else gpus


def ask(what: str) -> bool:
    """The script needs a missing GPU for `what`. If the stand-in is off, samerun starts the run again with it on."""
    if on:
        for prepare in at_request:
            prepare()
    elif _marker is not None and not _marker.exists() and not _library_is_importing():
        _note(_marker, what)
    return on


def note_inquiry() -> None:
    """From within a handler, which has answered that there is no GPU."""
    global inquiry
    if inquiry is not None and caller_is_told():
        inquiry.touch()
        inquiry = None


def _note(path: Path, what: str) -> None:
    site = next(iter(user_code.user_stack()), None)
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        draft.write_text(json.dumps({"asked_for": what, "file": site and site.file, "line": site and site.line}))
        draft.replace(path)
    except OSError as error:
        raise SamerunError(f"cannot record in {path} that the script needs a GPU: {error}") from error


def caller() -> FrameType | None:
    """From within a handler: the frame that called the intercepted function."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is not vars(intercept):
        frame = frame.f_back
    while frame is not None and frame.f_globals is vars(intercept):
        frame = frame.f_back
    return frame


def module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__", "")) if frame else ""


def is_told(frame: FrameType) -> bool:
    """The script and its libraries see the GPUs. torch and the frameworks do not, and so keep to their CPU paths."""
    return user_code.is_users(frame) or user_code.is_a_librarys(frame)


def caller_is_told() -> bool:
    """From within a handler."""
    frame = caller()
    return frame is not None and is_told(frame) and not _library_is_importing()


def caller_is_users(through: tuple[str, ...] = ()) -> bool:
    """From within a handler: whether the user's code made the call, perhaps by way of the modules `through`."""
    frame = caller()
    while frame is not None and module_of(frame).startswith(through):
        frame = frame.f_back
    return frame is not None and user_code.is_users(frame)


@functools.cache
def brings_kernels(package: str) -> bool:
    """An installed package with Triton kernels picks them by a tensor's device, and there is no GPU to run them."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package and module]
    return any(
        "triton" in vars(module) and user_code.is_installed(vars(module).get("__file__") or "") for module in modules
    )


def _library_is_importing() -> bool:
    """It is then feeling for hardware to load kernels for, and a warm parent may have imported it long before."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not user_code.is_users(frame):
        if frame.f_code.co_name == "_find_and_load":
            return True
        frame = frame.f_back
    return False
