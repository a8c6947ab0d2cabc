"""Records how a process ends."""

import atexit
import faulthandler
import linecache
import os
import re
import signal
import sys
import threading
import time
import traceback
from types import TracebackType
from typing import Any, Literal

import torch
import torch.distributed as dist

from samerun._agent import emulation, manifest
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import steps
from samerun._agent.loop.batches import feed
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder import evaluation, initial_weights, setups
from samerun._agent.recorder.recording import diagnostics, guarded, is_checking, recorder
from samerun._agent.recorder.step_events import write_last_steps
from samerun._agent.user_code import Frame, is_a_librarys, is_users
from samerun._core.errors import OWN_FAILURE, SamerunError
from samerun._core.record import schema

_HANDING_ON = re.compile(r"\b(call|func|handle|module)\b|\*args")
_COMMUNICATION = ("gloo", "nccl", "connection closed by peer", "connection reset", "timed out", "broken pipe")


@guarded
def _end(how: Literal["finished", "stopped", "crashed"], error: BaseException | None = None) -> None:
    record = recorder()
    if record.status.ended or torch.utils.data.get_worker_info() or not (record.is_open or error):
        return
    feed().end()
    evaluation.close_window()
    write_last_steps()
    if record.is_open and how == "finished":
        setups.write()
    record.note_hooks()
    record.read_deferred()
    if is_checking() and how == "finished" and not position().steps:
        initial_weights.note_if_unmoved()
    event = schema.End(how, time.time())
    if error is not None:
        event.error, event.site = type(error).__name__, record.site(_raised_at(error))
        # The message is searched but not kept, since it may quote the user's data.
        event.communicating = isinstance(error, RuntimeError) and (
            isinstance(error, dist.DistError) or any(word in str(error).lower() for word in _COMMUNICATION)
        )
        if folder := diagnostics():
            (folder / f"{os.getpid()}.traceback").write_text(_without_samerun(error), errors="replace")
    record.add(event)
    record.status.ended = how
    record.sync(urgent=True)


def _raised_at(error: BaseException) -> tuple[Frame, ...]:
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    return tuple(Frame(os.path.abspath(f.f_code.co_filename), line, f.f_code.co_name) for f, line in frames[:-5:-1])  # noqa: PTH100


def _without_samerun(error: BaseException) -> str:
    """The traceback that the script would have had by itself, unless it is samerun that failed."""
    if _is_the_stand_ins(error):
        return f"{OWN_FAILURE}\n{''.join(traceback.format_exception(error))}"
    report = traceback.TracebackException.from_exception(error)
    own = {frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__) if _is_own(frame)}
    report.stack[:] = [frame for frame in report.stack if frame.filename not in own]
    return "".join(report.format())


def _is_the_stand_ins(error: BaseException) -> bool:
    """Raised in its own work, and not in a call that it only hands on. The recorder's failures end no script."""
    for depth, (frame, line) in enumerate(reversed(list(traceback.walk_tb(error.__traceback__)))):
        if is_users(frame) or is_a_librarys(frame) or isinstance(error, SamerunError):
            return False
        if frame.f_globals.get("__name__", "").startswith(emulation.__name__):
            return not _HANDING_ON.search(linecache.getline(frame.f_code.co_filename, line))
        if not depth and frame.f_globals.get("__name__") == intercept.__module__:
            return True
    return False


def _is_own(frame: Any) -> bool:
    return (frame.f_globals.get("__name__") or "").startswith("samerun.") and not is_users(frame)


def _end_all() -> None:
    for thread.replica in list(recorder.instances):
        _end("finished")


def _failed(error: BaseException) -> bool:
    return not isinstance(error, SystemExit) or error.code not in (None, 0)


def _ending(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    """For a child process's main function: such a process runs neither exit handlers nor the exception hook."""
    try:
        result = call(*args, **kwargs)
    except BaseException as error:
        _end(*(("crashed", error) if _failed(error) else ("finished", None)))
        raise
    _end_all()
    return result


def _spawned(call: Call, /, function: Call, *args: Any) -> Any:
    return call(lambda *arguments: _ending(function, *arguments), *args)


def _exit(call: Call, /, status: Any = None) -> Any:
    """Hydra and others print an exception themselves, and then exit."""
    if status not in (None, 0) and recorder().is_open and threading.current_thread() is threading.main_thread():
        _end("crashed", sys.exc_info()[1] or SystemExit(status))
    return call(status)


def stop() -> None:
    """Close the record, and stand still."""
    _end("stopped")
    # Exiting would break the collectives of ranks that are a little behind. samerun ends them all.
    threading.Event().wait()


@guarded
def _sync() -> None:
    recorder().sync()


def _answer_stack_requests() -> None:
    """Lets samerun ask where a hung process is waiting, even one that holds the GIL."""
    if folder := diagnostics():
        file = os.open(folder / f"{os.getpid()}.stack", os.O_WRONLY | os.O_CREAT, 0o600)
        faulthandler.register(signal.SIGURG, file, all_threads=False)


def install() -> None:
    previous = sys.excepthook

    def note_crash(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        _end("crashed", error)
        previous(kind, error, trace)

    sys.excepthook = note_crash
    atexit.register(_end_all)
    steps.step_counted.connect(_sync)
    for target in manifest.ENDING_A_WORKER:
        intercept(target, Layer.RECORDER, _ending)
    intercept("torch.multiprocessing.spawn:_wrap", Layer.RECORDER, _spawned)
    intercept("sys:exit", Layer.RECORDER, _exit)
    _answer_stack_requests()
    os.register_at_fork(after_in_child=_answer_stack_requests)
