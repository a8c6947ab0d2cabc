"""Lets ranks decide alike through files, since a collective of samerun's could cross one of the script's."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

_POLL_SECONDS = 0.002


def world() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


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
