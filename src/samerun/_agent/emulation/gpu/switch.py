"""Whether the stand-in is on, what turned it on, and who is asking."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from samerun._agent import user_code
from samerun._agent.hooks import intercept
from samerun._core.errors import SamerunError
from samerun._core.jobs import StandIn


class Settings(NamedTuple):
    gpus: int = 1
    marker: Path | None = None
    hint: Path | None = None
    eager: bool = False


settings = Settings()
on = False
# The real GPUs.
present = 0

# Run once, when it turns on; and at each request, for what a thread has to set up for itself.
at_start: list[Callable[[], None]] = []
at_request: list[Callable[[], None]] = []
find_generator: Callable[[Sequence[Any], Mapping[str, Any]], Any] = lambda args, kwargs: None  # noqa: E731

_written: set[Path] = set()


def configure(job: StandIn) -> None:
    global settings
    # The script may change its working folder.
    marker, hint = (Path(file).absolute() if file else None for file in (job.marker, job.hint))
    settings = Settings(job.gpus, marker, hint, job.eager)


def count() -> int:
    """How many GPUs the script sees. It may narrow them down as it would real ones."""
    visible = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return min(settings.gpus, len(visible)) if visible and not present else settings.gpus


def ask(what: str) -> bool:
    """The script needs a missing GPU for `what`: turn on. False where a library is only feeling for hardware."""
    if not on or (settings.marker and settings.marker not in _written):
        if _library_is_importing():
            return False
        note(settings.marker, what)
    turn_on()
    return True


def turn_on() -> None:
    global on
    if not on:
        on = True
        with intercept.together():
            for prepare in at_start:
                prepare()
    for prepare in at_request:
        prepare()


def note(path: Path | None, what: str) -> None:
    """Record `what` and the user's line in `path`, unless some process already has."""
    if path is None or path in _written:
        return
    site = next(iter(user_code.user_stack()), None)
    text = json.dumps({"asked_for": what, "file": site and site.file, "line": site and site.line})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        if not path.is_file():
            raise SamerunError(f"the GPU stand-in cannot record that it is on in {path}: {error}") from error
    _written.add(path)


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


def called_by_user(through: tuple[str, ...] = ()) -> bool:
    """From within a handler: whether the user's code made the call, perhaps by way of the modules `through`."""
    frame = caller()
    while frame is not None and module_of(frame).startswith(through):
        frame = frame.f_back
    return frame is not None and user_code.is_users(frame)


def _library_is_importing() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not user_code.is_users(frame):
        if frame.f_code.co_name == "_find_and_load":
            return True
        frame = frame.f_back
    return False
