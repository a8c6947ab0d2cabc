"""A command that has been started."""

import os
import threading
from collections.abc import Sequence

from samerun._driver.launch.process import Process
from samerun._driver.launch.ranks import Port

_LONGEST_OUTPUT = 1 << 20


class Running:
    """One process for each rank, or one for a command that launches itself. Thread-safe."""

    def __init__(self, processes: Sequence[Process], port: Port | None) -> None:
        self._processes = processes
        self._port = port
        self._lock = threading.RLock()

    def exit_codes(self) -> list[int | None]:
        """None while a process is alive, and -N if signal N ended it."""
        with self._lock:
            codes = [process.exit_code() for process in self._processes]
            if self._port and None not in codes:
                self._port.release()
            return codes

    def done(self) -> bool:
        return None not in self.exit_codes()

    def output(self, index: int, last_lines: int = 40) -> str:
        """The end of what a process has written, standard output and errors together."""
        with self._processes[index].log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LONGEST_OUTPUT))
            lines = log.read().decode(errors="replace").removesuffix("\n").split("\n")
        # A progress bar redraws its line; a terminal would show the last drawing.
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines[max(0, len(lines) - last_lines) :])

    def cpu_seconds(self) -> float:
        """Used so far by the processes and all their descendants. It never falls, and stands still in an idle hang."""
        with self._lock:
            return sum(process.cpu_seconds() for process in self._processes)

    def pids(self) -> list[int]:
        """The started processes and all their descendants, orphans included."""
        with self._lock:
            return [pid for process in self._processes for pid in process.pids()]

    def stop(self) -> None:
        """Kill whatever is left, and return once it is gone."""
        with self._lock:
            for process in self._processes:
                process.let_go()
            for process in self._processes:
                process.wait_until_gone()
            if self._port:
                self._port.release()
