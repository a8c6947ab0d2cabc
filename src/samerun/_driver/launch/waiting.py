"""Waits for a running side, and decides how it ended."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from samerun._core.record.schema import Status
from samerun._driver.launch import Running
from samerun._driver.records.reader import read_status, record_files

_POLL_SECONDS = 0.05
# How long the other ranks get to reach their own end, once one has stopped or failed.
_GRACE_SECONDS = 3.0
# Every rank is waiting for another and none uses the CPU, so waiting longer cannot help.
_DEADLOCK_SECONDS = 8.0
_IDLE_SHARE = 0.1


@dataclass
class Watch:
    """`hung` is set if it made no progress; `stacks` then says where each process was, by process id."""

    running: Running
    record: Path
    diagnostics: Path
    timeout: float
    # Where it is known how many processes report, the run is over as soon as all have, and not before.
    ranks: int = 0
    over: bool = False
    hung: bool = False
    exit_codes: list[int | None] = field(default_factory=list)
    statuses: list[Status] = field(default_factory=list)
    stacks: dict[int, str] = field(default_factory=dict)
    waited: float = 0.0
    _changed_at: float = field(default_factory=time.monotonic)
    _idle_since: float = field(default_factory=time.monotonic)
    _cpu: tuple[float, float] = (0.0, 0.0)

    def poll(self) -> None:
        if self.over:
            return
        now, codes = time.monotonic(), self.running.exit_codes()
        statuses = [status for path in record_files(self.record) if (status := read_status(path))]
        if (statuses, codes) != (self.statuses, self.exit_codes):
            self.statuses, self.exit_codes = statuses, codes
            self._changed_at = self._idle_since = now
        self.waited = now - self._changed_at
        if None not in codes or self._has_ended(now):
            self.finish()
        elif self.waited > self.timeout or self._is_deadlocked(now):
            self.hung = True
            self._ask_for_stacks()
            self.finish()

    def _has_ended(self, now: float) -> bool:
        endings = [status.ended for status in self.statuses]
        if ("stopped" in endings or self.ranks) and all(endings) and len(endings) >= self.ranks:
            return True
        failed = any(self.exit_codes) or "crashed" in endings
        # A script can hang after its last line of work, while it frees its process group.
        if failed or "stopped" in endings or (endings and all(ending == "finished" for ending in endings)):
            return self._idle_for(now) > _GRACE_SECONDS or (failed and self.waited > 5 * _GRACE_SECONDS)
        return "off" in endings

    def _is_deadlocked(self, now: float) -> bool:
        waiting = [status.inside for status in self.statuses if not status.ended]
        # Ranks that are all in one call may only be slow, as when a name server keeps a rendezvous waiting.
        places = {(status.inside, status.collectives, status.backwards, status.ended) for status in self.statuses}
        patience = _DEADLOCK_SECONDS * (1 if len(places) > 1 else 8)
        return bool(waiting) and all(waiting) and self._idle_for(now) > patience

    def _idle_for(self, now: float) -> float:
        then, used = self._cpu
        if now - then >= 1 and self.waited >= 0.5:
            self._cpu = now, self.running.cpu_seconds()
            if self._cpu[1] - used > _IDLE_SHARE * (now - then):
                self._idle_since = now
        return now - self._idle_since

    def _ask_for_stacks(self) -> None:
        files = {pid: self.diagnostics / f"{pid}.stack" for pid in self.running.pids()}
        for pid, file in files.items():
            with contextlib.suppress(ProcessLookupError):
                if file.exists():
                    os.kill(pid, signal.SIGURG)
        time.sleep(0.5)
        self.stacks = {pid: file.read_text(errors="replace") for pid, file in files.items() if file.exists()}

    def finish(self) -> None:
        self.running.stop()
        self.over = True


def wait_for(watches: Sequence[Watch], tick: Callable[[], object] = lambda: None) -> bool:
    """False if `tick` gave something true, which stops the runs."""
    while True:
        for watch in watches:
            watch.poll()
        if tick():
            for watch in watches:
                watch.finish()
            return False
        if all(watch.over for watch in watches):
            return True
        time.sleep(_POLL_SECONDS)
