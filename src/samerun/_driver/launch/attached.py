"""Run a command as the user's own job: on their terminal, with their signals and their exit status."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

import psutil

from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, environment
from samerun._driver.launch.command import Command
from samerun._driver.launch.ranks import Port, rank_environments

_GRACE_SECONDS = 30
_POLL_SECONDS = 0.05
# Python ignores these for itself, and a command must not inherit that.
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

_owns_process = False


def claim_process() -> None:
    """Declare that this process is the `samerun` command and nothing else, so that it may be replaced."""
    global _owns_process
    _owns_process = True


def run_attached(command: Command, job: Job) -> int:
    """Run to the end, and return the exit code as a shell would: 128 + N for signal N.

    A claimed process becomes the command, since nothing that stands in between can pass on every signal exactly once.
    The call then returns 0 in a detached copy, after the command has ended, for last messages and cleaning up.
    """
    base = environment(job, {**os.environ, **command.env})
    if _owns_process and command.processes is None:
        _become(command.argv, base)
        return 0
    started: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as stack:
        environments = [base]
        if command.processes is not None:
            port = Port()
            stack.callback(port.release)
            threads = {"OMP_NUM_THREADS": "1"} if command.processes > 1 else {}
            environments = rank_environments(command.processes, port, {**threads, **base})
        stack.callback(_end, started)
        for env in environments:
            try:
                started.append(subprocess.Popen(command.argv, env=env))
            except OSError as error:
                raise _cannot_start(command.argv, error) from None
        code = _first_failure(started)
    return code if code >= 0 else 128 - code


def _become(argv: Sequence[str], env: Mapping[str, str]) -> None:
    job = psutil.Process()
    # Starting the command closes the pipe, and a failure to start it writes there.
    outcome, failure = os.pipe()
    if not _detach():
        _execute(argv, env, failure)
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        # The job's locks and pipes are not to outlast it.
        if descriptor > 2 and descriptor != outcome:
            with contextlib.suppress(OSError):
                os.close(descriptor)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):
        os.dup2(nowhere, descriptor)
    if os.read(outcome, 1):
        os._exit(0)
    with contextlib.suppress(psutil.Error):
        while job.is_running() and job.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)


def _detach() -> bool:
    """True in a new process that is neither this one's child nor in its group. The job can do without one."""
    if os.getpid() == 1:
        # A container's first process would adopt it.
        return False
    # A scheduler may signal every process of a job, and the copy leaves by itself.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with contextlib.suppress(OSError):
        if not (child := os.fork()):
            with contextlib.suppress(OSError):
                os.setsid()
                if not os.fork():
                    return True
            os._exit(0)
        os.waitpid(child, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return False


def _execute(argv: Sequence[str], env: Mapping[str, str], failure: int) -> NoReturn:
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), env)
    except OSError as error:
        for number in _IGNORED_BY_PYTHON:
            signal.signal(number, signal.SIG_IGN)
        os.write(failure, b"!")
        raise _cannot_start(argv, error) from None


def _cannot_start(argv: Sequence[str], error: OSError) -> SamerunError:
    return SamerunError(f"Cannot start {argv[0]!r}: {error.strerror}.")


def _first_failure(started: Sequence[subprocess.Popen[bytes]]) -> int:
    while True:
        codes = [process.poll() for process in started]
        if any(codes) or None not in codes:
            return next(filter(None, codes), 0)
        time.sleep(_POLL_SECONDS)


def _end(started: Sequence[subprocess.Popen[bytes]]) -> None:
    """Ranks that outlive a failed one would wait for it forever."""
    for process in started:
        process.terminate()
    for process in started:
        try:
            process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
