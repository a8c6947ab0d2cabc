"""Notes between ranks, through the process group's key-value store.

No collective call is made and no key is waited for, so a rank that is late, dead or unguarded holds nobody up.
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
            while self._outbox:
                key, text = self._outbox.popleft()
                # The first rank to report a fault keeps the key, so that all read the same report.
                store.compare_set(key, "", text)
                if key.startswith(f"{self._prefix}/fault/"):
                    store.set(any_fault, "1")
            for step in steps:
                if not store.check([key := f"{self._prefix}/summary/{self.peer}/{step}"]):
                    break
                self.summaries[step] = json.loads(store.get(key))
                store.delete_key(key)
            if store.check([any_fault]):
                for code in FIXES:
                    if code not in self.faults and store.check([key := f"{self._prefix}/fault/{code}"]):
                        self.faults[code] = json.loads(store.get(key))
        except Exception as error:
            self.error = error
