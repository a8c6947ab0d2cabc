"""In a Python that a checked command has just started: lets a warm fork do its work, and stands in for that fork.

To whoever started it, this process is the child. It passes signals on, and ends as the fork does.
"""

import contextlib
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from samerun._core.launch import request
from samerun._core.launch.python_target import is_spawned, python_target

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def offer() -> None:
    """Returns if this process is to do its work itself."""
    name = os.environ.get(request.ADOPTER)
    argv = [sys.executable, *sys.orig_argv[1:]]
    if not name or os.environ.get(request.STARTED_COLD) == str(os.getpid()):
        return
    if not (python_target(argv) or is_spawned(argv)):
        return
    descriptors = list(filter(_is_inherited, (int(path.name) for path in Path("/proc/self/fd").iterdir())))
    if len(descriptors) > request.MOST_DESCRIPTORS:
        return
    with socket.socket(socket.AF_UNIX) as adopter:
        try:
            adopter.connect(f"\0{name}")
            # The request holds the environment's secrets, and anyone may take a name that samerun has given up.
            if request.peer_of(adopter).user != os.geteuid():
                return
            own = request.Request(argv, dict(os.environ), str(Path.cwd()), None, [], descriptors=descriptors)
            channel = request.send(adopter, own, descriptors)
        except OSError:
            return
    with channel, channel.makefile("rb") as answers:
        if answers.readline():
            for number in _PASSED_ON:
                signal.signal(number, lambda number, _: channel.send(bytes([number])))
            _end_as(int(answers.readline() or -signal.SIGKILL))


def _is_inherited(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def _end_as(code: int) -> NoReturn:
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)
