"""Finds the ranks that are this one's replicas, and passes notes to them through the process group's store.

No collective call is made and no key is waited for, so a rank that is late, dead or unguarded holds nobody up.

torchrun's store outlives a restart of the workers, and its restart count cannot tell the attempts apart: each node
keeps its own, and leaves out changes of members. So notes are dated by a counter in the store. A rank that finds that
it has been here before ignores those from before its return.
"""

import json
import os
import threading
from collections import Counter, deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samerun._tensors import exchange
from samerun.guard.faults import FIXES

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# Seconds that training waits for the store itself. A healthy one answers within milliseconds.
PATIENCE = 1.0

# Guards on one group find each other by the order in which they were made.
_made: Counter[object] = Counter()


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


def replica_group(model: nn.Module) -> "dist.ProcessGroup | None":
    """The data-parallel group, if the model's wrapper tells it."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            group: dist.ProcessGroup = module.process_group
            return group
    return None


def obstacle(model: nn.Module, group: "dist.ProcessGroup | None") -> str | None:
    """Why ranks cannot be compared, in a job that has several."""
    if not exchange.has_group():
        launched = os.environ.get("WORLD_SIZE", "1")
        return None if launched == "1" else f"WORLD_SIZE is {launched}, but this process is in no process group"
    meshes = {parameter.device_mesh for parameter in model.parameters() if hasattr(parameter, "device_mesh")}
    only_sharded = any(base.__name__ == "FSDPModule" for module in model.modules() for base in type(module).__mro__)
    if group is None and meshes and not (only_sharded and all(mesh.ndim == 1 for mesh in meshes)):
        return "the model is split over a device mesh, so pass its data-parallel `group`"
    return None


def open_board(group: "dist.ProcessGroup | None") -> Board | None:
    """None for a process without peers."""
    if not exchange.has_group() or dist.get_world_size(group) < 2:
        return None
    group = group or dist.group.WORLD
    assert group is not None
    _made[name := group.group_name] += 1
    prefix = f"samerun-guard/{group.size()}/{_made[name]}"
    board = Board(exchange.store_of(group), prefix, group.rank(), group.size())
    board.exchange()
    return board
