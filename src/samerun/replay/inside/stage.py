"""This process's instructions, its report, and the samples that it is working on."""

import collections
import dataclasses
import json
import os
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

from samerun.loop.batches import feed
from samerun.loop.signals import position
from samerun.record.schema import Status
from samerun.record.writer import Writer
from samerun.replay.exchange import Deal, Instructions, NoisePlace, Report

told: Instructions
report = Report()
# Set while the replay collates a batch, which is before the script has it.
collating: list[int] | None = None
# Set while a collate function is in a loop over its samples: the one in hand, and how often each line has drawn for it.
in_hand: tuple[int, collections.Counter[str]] | None = None
_status: Writer | None = None


def load(file: Path) -> None:
    global told
    told = Instructions(**json.loads(file.read_text()))
    told.deals = [[Deal(**deal) for deal in rank] for rank in told.deals]  # type: ignore[arg-type]
    told.noise = [NoisePlace(**place) for place in told.noise]  # type: ignore[arg-type]


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def deals() -> list[Deal]:
    return told.deals[rank()] if rank() < len(told.deals) else []


def has_no_loader() -> bool:
    return any(not deal.passes for deal in told.deals[0])


def current_batch() -> tuple[Hashable, list[int]]:
    """Something that stands for the batch in hand, and its samples' ids, of which there are none outside training."""
    if collating is not None:
        return ("collating", collating[0]), collating
    if has_no_loader():
        number, batches = feed().loose_batches, deals()[0].batches if deals() else []
        return position().backwards, batches[number] if number < len(batches) else []
    batch = feed().current()
    if batch is None:
        return None, []
    ids = batch.notes.get("ids", [])
    return (batch, batch.part), ids if batch.part is None else ids[batch.part.start : batch.part.stop]


def note(items: list[str], text: str) -> None:
    if text not in items:
        items.append(text)


def show_progress(ended: str = "", calls: int = 0) -> None:
    """`calls` counts the work within a slow step, which would otherwise look like a hang."""
    global _status
    _status = _status or Writer(Path(told.output), "status")
    _status.set_status(Status(position().steps, position().backwards, batches=calls, inside="the replay", ended=ended))


def finish() -> NoReturn:
    """Report, and stand still: exiting would break the collectives of ranks that are a little behind."""
    report.rank = rank()
    Path(told.output, f"report-{os.getpid()}.json").write_text(json.dumps(dataclasses.asdict(report)))
    show_progress("stopped")
    while True:
        threading.Event().wait()


def give_up(reason: str) -> NoReturn:
    report.obstacles.append(reason)
    finish()
