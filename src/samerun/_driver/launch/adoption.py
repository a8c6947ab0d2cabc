"""Takes over the Python processes that a command starts, as torchrun and Lightning do, so that they start warm too."""

import contextlib
import os
import resource
import secrets
import select
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

from samerun._core.launch import request
from samerun._core.launch.request import Request
from samerun._driver.launch.process import Process

# Gives None to leave the process to itself.
Adopt = Callable[[Request, Sequence[int]], Process | None]

# Another thread may read the supervisor's last words first.
_POLL_SECONDS = 0.1


class Adopter:
    """Linux only. `pids` are the command's processes, and `lock` is the one that is held around each `Process`."""

    def __init__(self) -> None:
        self.name = f"samerun-{secrets.token_hex(12)}"
        # A name that is no file's, since the sandbox lays its overlays over those.
        self._listener = socket.create_server(f"\0{self.name}", family=socket.AF_UNIX)

    def open(self, adopt: Adopt, pids: Callable[[], list[int]], lock: Any) -> None:
        self._adopt, self._pids, self._lock = adopt, pids, lock
        threading.Thread(target=self._listen, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError), connection, contextlib.ExitStack() as stack:
            pid = request.peer_of(connection).pid
            if pid not in self._pids() or not _has_our_limits(pid) or not (received := request.receive(connection)):
                return
            asked, channel, descriptors = received
            stand_in = stack.enter_context(socket.socket(fileno=channel))
            for descriptor in descriptors:
                stack.callback(os.close, descriptor)
            if process := self._adopt(asked, descriptors):
                self._relay(process, stand_in)

    def _relay(self, process: Process, stand_in: socket.socket) -> None:
        try:
            stand_in.sendall(b"adopted\n")
            while True:
                with self._lock:
                    code, channel = process.exit_code(), process.fileno()
                if code is not None:
                    stand_in.sendall(b"%d\n" % code)
                    return
                waiting = select.poll()
                for descriptor in (channel, stand_in):
                    waiting.register(descriptor, select.POLLIN)
                if stand_in.fileno() in dict(waiting.poll(1000 * _POLL_SECONDS)):
                    if not (signals := stand_in.recv(64)):
                        raise ConnectionResetError
                    with self._lock:
                        process.send_signals(signals)
        except OSError:
            with self._lock:
                process.let_go()


def _has_our_limits(pid: int) -> bool:
    """A fork would not have those that `taskset` or `ulimit` have set."""
    limits = (resource.RLIMIT_NOFILE, resource.RLIMIT_AS, resource.RLIMIT_STACK)
    return os.sched_getaffinity(pid) == os.sched_getaffinity(0) and all(
        resource.prlimit(pid, limit) == resource.getrlimit(limit) for limit in limits
    )
