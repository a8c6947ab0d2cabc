"""Notes between ranks, through the process group's key-value store.

No collective call is made and no key is waited for, so a rank that is late, dead or unguarded holds nobody up.

torchrun's store outlives a restart of the workers, and its restart count cannot tell the attempts apart: each node
keeps its own, and leaves out changes of members. So notes are dated by a counter in the store. A rank that finds that
it has been here before ignores those from before its return.
"""

import json
import threading
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from samerun.guard.faults import FIXES

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# Seconds that training waits for the store itself. A healthy one answers within milliseconds.
PATIENCE = 1.0


class Board:
    """Ranks form a ring, in which each reads the next one's summaries. Faults are for all to read."""

    def __init__(self, store: "Store", prefix: str, rank: int, size: int) -> None:
        self._store, self._prefix, self.rank = store, prefix, rank
        self.peer = (rank + 1) % size
        self._outbox: deque[tuple[str, str]] = deque(maxlen=64)
        self._since: int | None = None
        self._thread: threading.Thread | None = None
        self.summaries: dict[int, Any] = {}
        self.faults: dict[str, Any] = {}
        self.error: Exception | None = None

    def post_summary(self, step: int, summary: Any) -> None:
        self._outbox.append((f"{self._prefix}/summary/{self.rank}/{step}", json.dumps(summary)))

    def post_fault(self, code: str, fault: Any) -> None:
        self._outbox.append((f"{self._prefix}/fault/{code}", json.dumps(fault)))

    def exchange(self, steps: Collection[int] = ()) -> None:
        """Send what was posted, and take in any faults and those of the peer's summaries for `steps` that exist."""
        if self.error is not None or (self._thread is not None and self._thread.is_alive()):
            return
        # The store's host may be frozen, and then even a read that waits for no key never returns.
        self._thread = threading.Thread(target=self._talk, args=(list(steps),), name="samerun-guard", daemon=True)
        self._thread.start()
        self._thread.join(PATIENCE)

    def _talk(self, steps: list[int]) -> None:
        store, any_fault = self._store, f"{self._prefix}/faulty"
        try:
            if self._since is None:
                self._since = self._now() if store.add(f"{self._prefix}/arrivals/{self.rank}", 1) > 1 else 0
            while self._outbox:
                key, text = self._outbox.popleft()
                self._write(key, text)
                if key.startswith(f"{self._prefix}/fault/"):
                    store.set(any_fault, "1")
            for step in steps:
                if (summary := self._read(key := f"{self._prefix}/summary/{self.peer}/{step}")) is None:
                    break
                self.summaries[step] = summary
                store.delete_key(key)
            if store.check([any_fault]):
                for code in FIXES:
                    if code not in self.faults and (fault := self._read(f"{self._prefix}/fault/{code}")) is not None:
                        self.faults[code] = fault
        except Exception as error:
            self.error = error

    def _now(self) -> int:
        return self._store.add(f"{self._prefix}/clock", 1)

    def _write(self, key: str, text: str) -> None:
        """The first rank to report a fault keeps the key, so that all read the same report."""
        note = f"{self._now()} {text}"
        held = self._store.compare_set(key, "", note).decode()
        if held != note and (self._is_stale(held) or "/summary/" in key):
            self._store.compare_set(key, held, note)

    def _read(self, key: str) -> Any:
        note = self._store.get(key).decode() if self._store.check([key]) else None
        return None if note is None or self._is_stale(note) else json.loads(note.partition(" ")[2])

    def _is_stale(self, note: str) -> bool:
        return int(note.partition(" ")[0]) < (self._since or 0)
