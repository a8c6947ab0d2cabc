"""What a run's processes leave in its folder about the size of their models."""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar


@dataclass(frozen=True)
class Built:
    """A library's model under `--shrink`. With no `sizes`, it was left as it is."""

    name: str
    # Where its weights would have come from, if it is pretrained.
    source: str = ""
    # By setting: what the script asked for, and what was built.
    sizes: dict[str, list[Any]] = field(default_factory=dict)
    parameters: int = 0
    file: str = ""
    line: int = 0


@dataclass(frozen=True)
class Claim:
    """The least memory that a process needs, in bytes. What it `has_allocated` it may have freed since."""

    pid: int
    size: int
    has_allocated: bool = False


@dataclass(frozen=True)
class Refusal:
    """Why the run cannot go on. If it `is_crowded`, it would fit the machine without the other side."""

    reason: str
    is_for_memory: bool = False
    is_crowded: bool = False


Note = TypeVar("Note", Built, Claim, Refusal)


def leave(folder: str, note: Built | Claim | Refusal, number: int = 0) -> None:
    """It replaces this process's note of that kind and number, and appears whole."""
    file = Path(folder, f"{type(note).__name__}-{number:06}-{os.getpid()}.json")
    draft = file.with_suffix(".draft")
    draft.write_text(json.dumps(dataclasses.asdict(note), default=str))
    draft.replace(file)


def left_in(folder: str | Path, kind: type[Note]) -> list[Note]:
    notes = []
    for file in sorted(Path(folder).glob(f"{kind.__name__}-*.json")):
        with contextlib.suppress(OSError):
            notes.append(kind(**json.loads(file.read_text())))
    return notes
