"""What samerun and the remedies inside a script agree on: the codes, the measurements and the notes."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

# These act on what the run itself shows, and say what they leave alone. The others need a check or a record.
SAFE = ("shared-noise", "shared-augmentation", "unsynced-init", "repeated-order")
SCHEDULE = ("warmup-share", "schedule-horizon", "schedule-pace", "learning-rate-changed")
CURABLE = (*SAFE, "frozen-noise", "unsynced-gradients", "gradient-scale", "global-batch-changed", *SCHEDULE)


@dataclass(frozen=True)
class Order:
    """The reference reshuffles. Data sets are known by their lengths."""

    # Those that this side does not shuffle at all.
    unshuffled: list[int | None] = field(default_factory=list)
    # Those that the reference keeps in one order too.
    fixed: list[int | None] = field(default_factory=list)
    # The script's own shuffles that a check saw repeat. Any other might be a split that is made again.
    lines: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Scale:
    """The gradient is multiplied by `factor`, which holds for `world` processes."""

    factor: float = 1.0
    world: int | None = None
    # None where the whole gradient is off.
    tensors: list[int] | None = None
    # In place of a factor: by tag, the norms of the reference's weights and gradients at its first step.
    first_step: dict[int, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class BatchChange:
    """On `world` processes, loaders of data sets with these `lengths` get another batch size."""

    old: int
    new: int
    lengths: list[int | None]
    world: int


@dataclass(frozen=True)
class Rates:
    """`points` hold the samples up to the middle of a step, and then each group's learning rate."""

    points: list[list[float]]
    batch: int
    whose: str


@dataclass(frozen=True)
class Measured:
    """What a check or a record has shown. None stands for not measured. Tensors are known by their `tag`."""

    # For a `line` that draws while training: whether its numbers grow with the batch, and along which axis.
    noise: dict[str, tuple[bool, int | None]] = field(default_factory=dict)
    # The lines of collate functions and streams that draw for each sample.
    augmentation: list[str] | None = None
    order: Order | None = None
    replicas: list[int] = field(default_factory=list)
    unsynced: list[int] | None = None
    scale: Scale | None = None
    batch: BatchChange | None = None
    # For each optimizer, in the order of their first steps.
    schedule: list[Rates | None] = field(default_factory=list)


def tag(name: str, shape: Sequence[int]) -> int:
    """Short, since the measurements must fit into an environment variable."""
    return zlib.crc32(f"{name} {list(shape)}".encode())


def line(function: str, file: str, number: int) -> str:
    return f"`{function}` at {Path(file).name}:{number}"


def read_notes(folder: Path) -> list[str]:
    """What was changed comes first."""
    texts = (file.read_text(encoding="utf-8", errors="replace") for file in folder.glob("*.txt"))
    return sorted(filter(None, texts), key=lambda text: (text.startswith("Limit"), text))
