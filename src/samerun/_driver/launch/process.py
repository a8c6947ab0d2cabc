"""samerun's side of one started process and its supervisor."""

import contextlib
import dataclasses
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from samerun._core.launch.process_tree import descendants
from samerun._core.launch.request import Request
from samerun._driver.launch.pool import Parent

Submit = Callable[[Request], tuple[Parent, socket.socket]]

_KILL_SECONDS = 30


class Process:
    """Not thread-safe: `Running` holds a lock around it."""

    def __init__(self, request: Request, submit: Submit) -> None:
        self._submit = submit
        self._stopping = False
        self._waiting_cpu = self._tree_cpu = 0.0
        self.log = Path(request.log or os.devnull)
        self._send(request)

    def _send(self, request: Request) -> None:
        self.request = request
        self.parent, self._channel = self._submit(request)
        self._parent_cpu_before = _cpu_seconds(self.parent.process.pid, waited_for=False)
        self._channel.setblocking(False)
        self._received = b""
        self._told: dict[bytes, float] = {}
        self.ended = False

    def exit_code(self) -> int | None:
        self._listen()
        if b"exit" in self._told:
            return int(self._told[b"exit"])
        return -signal.SIGKILL.value if self.ended else None

    def pids(self) -> list[int]:
        self._listen()
        return [] if self.ended or b"supervisor" not in self._told else descendants([int(self._told[b"supervisor"])])

    def cpu_seconds(self) -> float:
        pids = self.pids()
        if self.ended:
            self._tree_cpu = max(self._tree_cpu, self._told.get(b"cpu", 0.0))
        elif b"supervisor" in self._told:
            self._tree_cpu = max(self._tree_cpu, sum(map(_cpu_seconds, [int(self._told[b"supervisor"]), *pids])))
        else:
            # A process whose parent is still importing is not idle.
            spent = _cpu_seconds(self.parent.process.pid, waited_for=False) - self._parent_cpu_before
            self._waiting_cpu = max(self._waiting_cpu, spent)
        return self._waiting_cpu + self._tree_cpu

    def fileno(self) -> int:
        """Readable when there is news."""
        return self._channel.fileno()

    def send_signals(self, numbers: bytes) -> None:
        self._channel.send(numbers)

    def let_go(self) -> None:
        """The supervisor then kills everything below it."""
        self._stopping = True
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def wait_until_gone(self) -> None:
        self._listen()
        if not self.ended and b"supervisor" in self._told:
            self._channel.settimeout(_KILL_SECONDS)
            self._listen()
        self._channel.close()
        self.ended = True

    def _listen(self) -> None:
        while not self.ended:
            try:
                data = self._channel.recv(4096)
            except (BlockingIOError, TimeoutError):
                return
            except ConnectionError:
                data = b""
            *lines, self._received = (self._received + data).split(b"\n")
            self._told.update((name, float(number)) for name, number in map(bytes.split, lines))
            if not data:
                self._closed()

    def _closed(self) -> None:
        self._channel.close()
        self.ended = True
        if b"child" in self._told and b"cpu" not in self._told:
            # The supervisor itself was killed.
            with contextlib.suppress(OSError):
                os.killpg(int(self._told[b"child"]), signal.SIGKILL)
        elif b"supervisor" not in self._told and not self._stopping:
            if self.request.preload:
                # The parent died importing. A cold start either works or shows the user why.
                self._send(dataclasses.replace(self.request, preload=[]))
            else:
                self.log.write_text("samerun's launching process ended before it could start this command\n")


def _cpu_seconds(pid: int, waited_for: bool = True) -> float:
    import psutil  # The user's interpreter, which also imports this package, may not have it.

    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        return 0.0
    return times.user + times.system + (times.children_user + times.children_system if waited_for else 0.0)
