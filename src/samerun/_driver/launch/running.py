"""A command that has been started."""

import os
import threading
from collections.abc import Mapping, Sequence

from samerun._core.launch.python_target import python_target
from samerun._driver.launch.adoption import Adopter
from samerun._driver.launch.pool import Parent
from samerun._driver.launch.process import Process
from samerun._driver.launch.process_count import is_launcher
from samerun._driver.launch.ranks import Port

_LONGEST_OUTPUT = 1 << 20
_RANKS = ("RANK", "LOCAL_RANK")


class Running:
    """One process for each rank, or one for a command that launches itself. Thread-safe."""

    def __init__(self, processes: Sequence[Process], port: Port | None, adopter: Adopter | None) -> None:
        self._processes = processes
        self._port, self._adopter = port, adopter
        # Those that the command has started itself, and that run as warm forks.
        self.adopted: list[Process] = []
        self.is_stopped = False
        self.lock = threading.RLock()

    @property
    def _everyone(self) -> list[Process]:
        return [*self._processes, *self.adopted]

    @property
    def is_gone(self) -> bool:
        return self.is_stopped or (self._adopter is None and all(process.ended for process in self._processes))

    def parents(self) -> set[Parent]:
        """Of the processes that are alive, and may train."""
        with self.lock:
            alive = (process for process in self._everyone if process.exit_code() is None)
            return {process.parent for process in alive if not is_launcher(process.request.argv)}

    def has_rank_of(self, env: Mapping[str, str]) -> bool:
        """Whether a script runs as that rank already. What it starts is then a helper, which it may know by its pid."""
        with self.lock:
            scripts = (process.request for process in self._everyone if process.exit_code() is None)
            own = (one.env for one in scripts if python_target(one.argv) and not is_launcher(one.argv))
            return any(all(one.get(name, "0") == env.get(name, "0") for name in _RANKS) for one in own)

    def exit_codes(self) -> list[int | None]:
        """None while a process is alive, and -N if signal N ended it."""
        with self.lock:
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
        with self.lock:
            return sum(process.cpu_seconds() for process in self._everyone)

    def pids(self) -> list[int]:
        """The started processes and all their descendants, orphans included."""
        with self.lock:
            return [pid for process in self._everyone for pid in process.pids()]

    def stop(self) -> None:
        """Kill whatever is left, and return once it is gone."""
        with self.lock:
            self.is_stopped = True
            if self._adopter:
                self._adopter.close()
            for process in self._everyone:
                process.let_go()
            for process in self._everyone:
                process.wait_until_gone()
            if self._port:
                self._port.release()
