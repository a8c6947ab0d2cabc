"""A parent process: it imports libraries once, then forks a kept process for each request."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from samerun._agent import start
from samerun._agent.warm_start import child, supervisor
from samerun._agent.warm_start.preload import Preloaded
from samerun._core.launch.request import Request, receive


def main() -> NoReturn:
    requests, lifeline = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    if sys.path[0] == "":
        del sys.path[0]
    _end_with(lifeline)
    preloaded = Preloaded()
    while received := receive(requests):
        request, channel, descriptors = received
        start.import_ahead(request.env)
        preloaded.load(request.preload)
        _reap(os.WNOHANG)
        if os.fork() == 0:
            requests.close()
            os.close(lifeline)
            signal.signal(signal.SIGIO, signal.SIG_DFL)
            _serve(request, channel, descriptors, preloaded)
        for descriptor in (channel, *descriptors):
            os.close(descriptor)
    _leave()


def _serve(request: Request, channel: int, descriptors: list[int], preloaded: Preloaded) -> NoReturn:
    try:
        supervisor.fork_kept(channel, descriptors)
        child.run(request, descriptors, preloaded)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _end_with(lifeline: int) -> None:
    """Leave when samerun does, even in the middle of an import. A thread would make forking unsafe."""
    signal.signal(signal.SIGIO, lambda *_: _leave())
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        _leave()


def _leave() -> NoReturn:
    # Waiting adds the scripts' CPU time to what `time samerun ...` reports.
    _reap(0)
    os._exit(0)


def _reap(options: int) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, options)[0]:
            pass
