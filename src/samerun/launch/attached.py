"""Run a command on the user's own terminal."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence

from samerun.errors import SamerunError
from samerun.inject.job import Job, environment
from samerun.launch.command import Command
from samerun.launch.ranks import Port, rank_environments

_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_GRACE_SECONDS = 30


def run_attached(command: Command, job: Job) -> int:
    """Run to the end, forwarding signals. Returns the exit code as a shell would: 128 + N for signal N."""
    base = environment(job, {**os.environ, **command.env})
    started: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as stack:
        environments = [base]
        if command.processes is not None:
            port = Port()
            stack.callback(port.release)
            threads = {"OMP_NUM_THREADS": "1"} if command.processes > 1 else {}
            environments = rank_environments(command.processes, port, {**threads, **base})
        early = stack.enter_context(_forwarding(started))
        stack.callback(_end, started)
        for env in environments:
            try:
                # Descriptors that the user's shell or scheduler opened for the command stay open.
                started.append(subprocess.Popen(command.argv, env=env, close_fds=False))
            except OSError as error:
                raise SamerunError(f"Cannot start {command.argv[0]!r}: {error.strerror}.") from None
        for number in early:
            _send(started, number)
        code = _first_failure(started)
    return code if code >= 0 else 128 - code


def _first_failure(started: Sequence[subprocess.Popen[bytes]]) -> int:
    if len(started) == 1:
        return started[0].wait()
    while True:
        codes = [process.poll() for process in started]
        if any(codes) or None not in codes:
            return next(filter(None, codes), 0)
        time.sleep(0.1)


def _end(started: Sequence[subprocess.Popen[bytes]]) -> None:
    """Ranks that outlive a failed one would wait for it forever."""
    _send(started, signal.SIGTERM)
    for process in started:
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _send(started: Sequence[subprocess.Popen[bytes]], number: int) -> None:
    for process in started:
        process.send_signal(number)


@contextlib.contextmanager
def _forwarding(started: Sequence[subprocess.Popen[bytes]]) -> Iterator[list[int]]:
    """Yields the signals that came before there was a process to take them."""
    early: list[int] = []

    def forward(number: int, frame: object) -> None:
        if not started:
            early.append(number)
        # The terminal has signalled the command too, and a second Ctrl-C would cut its clean-up short.
        elif not (number in _FROM_KEYBOARD and _in_foreground()):
            _send(started, number)

    numbers = _FORWARDED if threading.current_thread() is threading.main_thread() else ()
    # A signal that is ignored, as under nohup, must stay ignored in the command.
    before = {n: signal.signal(n, forward) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        yield early
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
