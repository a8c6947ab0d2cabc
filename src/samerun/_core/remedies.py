"""What samerun and the remedies inside a script agree on: the codes, the names of tensors and draws, and the notes."""

import zlib
from collections.abc import Sequence
from pathlib import Path

# These act on what the run itself shows, and say what they leave alone. The others need a check or a record.
SAFE = ("shared-noise", "shared-augmentation", "unsynced-init", "repeated-order")
SCHEDULE = ("warmup-share", "schedule-horizon", "schedule-pace", "learning-rate-changed")
CURABLE = (*SAFE, "frozen-noise", "unsynced-gradients", "gradient-scale", "global-batch-changed", *SCHEDULE)


def tag(name: str, shape: Sequence[int]) -> int:
    """Short, since the options must fit into an environment variable."""
    return zlib.crc32(f"{name} {list(shape)}".encode())


def line(function: str, file: str, number: int) -> str:
    return f"`{function}` at {Path(file).name}:{number}"


def read_notes(folder: Path) -> list[str]:
    """What was changed comes first."""
    texts = (file.read_text(encoding="utf-8", errors="replace") for file in folder.glob("*.txt"))
    return sorted(filter(None, texts), key=lambda text: (text.startswith("Limit"), text))
