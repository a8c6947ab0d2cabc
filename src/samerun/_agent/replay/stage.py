"""This process's instructions, where it is in them, and its report."""

import atexit
import bisect
import functools
import json
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from samerun._agent import manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.signals import Signal, position, thread
from samerun._agent.recorder import ending
from samerun._agent.recorder.recording import is_checking
from samerun._agent.recorder.writer import Writer
from samerun._agent.skim.session import asleep
from samerun._agent.user_code import Stack, user_stack
from samerun._core.findings import LibraryLine
from samerun._core.record.schema import Status
from samerun._core.replay import Deal, Frame, Instructions, Report
from samerun._tensors import exchange

P = ParamSpec("P")
T = TypeVar("T")

told: Instructions
report = Report()
# The script has run to its end, and the report is about to be written.
finishing: Signal[[]] = Signal()
_status: Writer | None = None
_rank = 0
# A loader's worker is forked from a process that trains, and must not report for it.
_training_process: int | None = None


def rank() -> int:
    """Also once the script has destroyed its process group."""
    global _rank
    if exchange.has_group():
        _rank = dist.get_rank()
    return _rank


def is_first_replica() -> bool:
    return rank() in (told.pipelines[0] if told.pipelines else [0])


def deals() -> list[Deal]:
    return told.deals[rank()] if rank() < len(told.deals) else []


def turn() -> int:
    steps = position().steps
    return steps - bisect.bisect_left(told.unpaired, steps)


def in_range() -> bool:
    now = turn()
    return any(start <= now < stop for start, stop in told.ranges) and not asleep()


def is_compared() -> bool:
    return in_range() and position().steps not in told.unpaired


def is_traced() -> bool:
    return turn() == told.traced_turn and is_compared()


def unwatched(work: Callable[P, T]) -> Callable[P, T]:
    """For samerun's own arithmetic, which the stand-in and the tracing would follow call by call."""

    @functools.wraps(work)
    def plainly(*args: P.args, **kwargs: P.kwargs) -> T:
        with torch._C.DisableTorchFunction():
            return work(*args, **kwargs)

    return plainly


def here(stack: Stack | None = None) -> Frame | None:
    return next(iter(user_stack() if stack is None else stack), None)


def inside(frame: Frame | None) -> list[LibraryLine]:
    """Only the candidate's libraries can be blamed."""
    return [] if told.lead else list(getattr(frame, "inside", ()))


def note(items: list[str], text: str) -> None:
    if text not in items:
        items.append(text)


def show_progress(ended: str = "", calls: int = 0) -> None:
    """`calls` counts the work within a slow step, which would otherwise look like a hang."""
    global _status, _training_process
    if _training_process != os.getpid():
        _status, _training_process = Writer(Path(told.output), "status"), os.getpid()
    assert _status is not None
    _status.set_status(Status(position().steps, position().backwards, batches=calls, inside="the replay", ended=ended))


def _write(ending: Any) -> None:
    report.rank, report.ending, report.turns = rank(), ending, turn()
    Path(told.output, f"report-{os.getpid()}.json").write_text(json.dumps(report, default=vars))
    show_progress(ending)


def stop() -> NoReturn:
    """Report, and stand still: exiting would break the collectives of ranks that are a little behind."""
    _write("stopped")
    if is_checking():
        # It is skimmed, so the recorder has a status to end as well.
        ending.stop()
    while True:
        threading.Event().wait()


def give_up(reason: str) -> NoReturn:
    report.obstacles.append(reason)
    stop()


def _end(error: BaseException | None) -> None:
    global _training_process
    if error is not None:
        Path(told.output, f"{os.getpid()}.traceback").write_text("".join(traceback.format_exception(error)))
    if _training_process == os.getpid() and report.steps:
        if error is None:
            finishing()
        _write("finished" if error is None else "crashed")
        _training_process = None


def _ending(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """For a child process's main function: such a process runs no exit handlers."""
    try:
        result = call(*args, **kwargs)
    except BaseException as error:
        _end(None if isinstance(error, SystemExit) and error.code in (None, 0) else error)
        raise
    _end(None)
    return result


def _before_destroying(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    rank()
    return call(*args, **kwargs)


def _at_exit() -> None:
    thread.fetch = None
    _end(getattr(sys, "last_value", None))


def install(file: Path) -> None:
    global told
    told = pickle.loads(file.read_bytes())
    atexit.register(_at_exit)
    for target in manifest.ENDING_A_WORKER:
        intercept(target, Layer.REPLAY, _ending)
    intercept("torch.distributed.distributed_c10d:destroy_process_group", Layer.REPLAY, _before_destroying)
