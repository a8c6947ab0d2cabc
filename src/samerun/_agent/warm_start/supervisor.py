"""The small process above each started one, which kills all that is below it once samerun lets go.

samerun lets go by closing the channel, which the kernel also does when samerun is killed. The supervisor
writes lines of "NAME NUMBER" to it: `supervisor` and `child` (process ids), `exit`, and at last `cpu`. Each byte
that it reads there is a signal for the child.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from typing import NoReturn

from samerun._core.launch.process_tree import descendants

_PR_SET_CHILD_SUBREAPER = 36


def fork_kept(channel: int, descriptors: list[int]) -> None:
    """Become a supervisor. Returns only in the process that it keeps, which alone has the `descriptors` then."""
    # Told before looking: if samerun has let go without seeing this line, nothing starts.
    _tell(channel, "supervisor", os.getpid())
    if _readable([channel], 0):
        os._exit(0)
    if sys.platform == "linux":
        # Orphans, such as the workers of a launcher that has died, then become the supervisor's children.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    child = os.fork()
    if child:
        for descriptor in descriptors:
            os.close(descriptor)
        _keep(channel, child)
    os.close(channel)
    os.setsid()


def _keep(channel: int, child: int) -> NoReturn:
    try:
        _tell(channel, "child", child)
        _watch(channel, child)
    finally:
        try:
            _kill_all(channel, child)
            times = os.times()
            _tell(channel, "cpu", times.children_user + times.children_system)
        finally:
            os._exit(0)


def _watch(channel: int, child: int) -> None:
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    ending = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
    for number in (signal.SIGCHLD, *ending):
        signal.signal(number, lambda *_: None)
    while _reap(channel, child):
        if channel not in _readable([channel, woken], None):
            if ending.intersection(os.read(woken, 4096)):
                return
        elif numbers := os.read(channel, 64):
            for sent in numbers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, sent)
        else:
            return


def _kill_all(channel: int, child: int) -> None:
    # Repeated, since a process may fork between being listed and being killed.
    while _reap(channel, child):
        for pid in descendants([os.getpid()]):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.005)
    if sys.platform != "linux":
        with contextlib.suppress(OSError):
            os.killpg(child, signal.SIGKILL)


def _reap(channel: int, child: int) -> bool:
    """Collect the children that have ended. False once there are none left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                _tell(channel, "exit", os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def _readable(descriptors: list[int], timeout: float | None) -> list[int]:
    return select.select(descriptors, [], [], timeout)[0]


def _tell(channel: int, name: str, number: float) -> None:
    with contextlib.suppress(OSError):
        os.write(channel, f"{name} {number}\n".encode())
