"""Every way in which samerun's code on one rank hears from the others.

- *Collectives* are for a library that the script calls on every rank itself.
- *The process group's store* is for a real job: it reaches every node, and cannot cross the script's collectives.
- *Files* are for a check, whose ranks share a machine but may be in a simulated group that has no store.
"""

import collections
import contextlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_POLL_SECONDS = 0.002
_PATIENCE_SECONDS = 60

_compared: collections.Counter[str] = collections.Counter()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world() -> int:
    return dist.get_world_size() if has_group() else 1


def is_grouped() -> bool:
    return world() > 1


def summed(value: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    on_gpu_only = value.device.type == "cpu" and dist.get_backend(group) == "nccl"
    total = value.to("cuda" if on_gpu_only else value.device, copy=True).contiguous()
    dist.all_reduce(total, group=group)
    return total.to(value.device)


def gathered(value: Any, group: "dist.ProcessGroup | None") -> list[Any]:
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def store_of(group: "dist.ProcessGroup | None") -> Any:
    c10d = dist.distributed_c10d
    return c10d._get_default_store() if group is None else c10d._get_process_group_store(group)


def _own_store() -> Any:
    """It may outlive a restart of the workers, which nothing counts alike on all nodes, so any key may be old."""
    return torch._C._distributed_c10d.PrefixStore("samerun", store_of(None))


def _comes_true(condition: Callable[[], bool]) -> bool:
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(2 * pause, 0.1))
    return True


def from_first_rank(topic: str, own: int) -> int:
    """The first that any rank 0 gave. Rank 0 never waits, and another keeps its own number if none comes."""
    store = _own_store()
    if dist.get_rank() == 0:
        return int(store.compare_set(topic, "", str(own)))
    return int(store.get(topic)) if _comes_true(lambda: store.check([topic])) else own


def compare(topic: str, own: dict[int, int], ranks: list[int]) -> tuple[list[int], list[int]] | None:
    """Of the keys that all these ranks have, those with equal values and those without.

    None, for all of them, if one does not come. Otherwise all are here, and a collective call is safe.
    """
    # Each fold of a cross-validation comes here with the same topic.
    _compared[topic] += 1
    store, door = _own_store(), f"{topic}/{_compared[topic]}/{ranks[0]}"
    table = json.dumps(list(own.items()))
    room = _host(store, door, table, ranks) if dist.get_rank() == ranks[0] else _visit(store, door, table)
    if room is None:
        return None
    tables = [dict(json.loads(store.get(f"{room}/{rank}"))) for rank in ranks]
    values = {key: {table[key] for table in tables} for key in sorted(set(own).intersection(*tables))}
    return [key for key in values if len(values[key]) == 1], [key for key in values if len(values[key]) > 1]


def _host(store: Any, door: str, table: str, ranks: list[int]) -> str | None:
    """Opens a room that no earlier attempt has used, and alone declares that all have met there."""
    room = f"room {store.add('rooms', 1)}"
    store.set(f"{room}/{dist.get_rank()}", table)
    store.set(door, room)
    have_come = _comes_true(lambda: store.check([f"{room}/{rank}" for rank in ranks]))
    return room if store.compare_set(room, "", "met" if have_come else "missed") == b"met" else None


def _visit(store: Any, door: str, table: str) -> str | None:
    """The door may still lead to an earlier attempt's room, which is closed or will never be."""
    entered: list[str] = []

    def is_decided() -> bool:
        room = store.get(door).decode() if store.check([door]) else None
        if room and room not in entered and not store.check([room]):
            store.set(f"{room}/{dist.get_rank()}", table)
            entered.append(room)
        return bool(entered) and store.check(entered[-1:])

    _comes_true(is_decided)
    return entered[-1] if entered and store.compare_set(entered[-1], "", "missed") == b"met" else None


def propose(file: Path, text: str) -> None:
    """The first proposal stands, and appears whole."""
    draft = file.with_name(f"{file.name}.{os.getpid()}")
    draft.write_text(text)
    with contextlib.suppress(FileExistsError):
        os.link(draft, file)
    draft.unlink()


def proposed(file: Path) -> str | None:
    return file.read_text() if os.access(file, os.F_OK) else None


def unanimous(topic: Path, vote: str, ranks: Sequence[int], deadline: float) -> bool | None:
    """Whether every rank casts this vote. None if one has not voted by the deadline."""
    ballots = [topic.with_name(f"{topic.name}-{rank}") for rank in ranks]
    propose(ballots[ranks.index(dist.get_rank())], vote)
    while None in (votes := [proposed(ballot) for ballot in ballots]):
        if time.monotonic() > deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return set(votes) == {vote}
