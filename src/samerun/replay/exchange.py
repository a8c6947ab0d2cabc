"""What samerun tells a replayed process, and what that process reports. Both go through the private folder."""

from dataclasses import dataclass, field
from typing import Literal

# File, line, function, column and end column.
Frame = tuple[str, int, str, int | None, int | None]


@dataclass
class Deal:
    """One loader's samples on one rank, as ids that are the same on both sides."""

    # The numbers of the loader's training passes. Empty for a loop that has no loader.
    passes: list[int]
    batches: list[list[int]]
    # The ids in the order that this rank reads them, which is all ranks' where it reads for all.
    reads: list[int]


@dataclass
class NoisePlace:
    file: str
    line: int
    name: str
    per_sample: bool
    axis: int | None = None


@dataclass
class Instructions:
    """The `lead` saves its weights, samples and gradients in `store`. Any other run loads them, and compares."""

    lead: bool
    store: str
    output: str
    steps: int
    # By rank.
    deals: list[list[Deal]]
    noise: list[NoisePlace]
    # With no loader: the samples' axis, and whether rows are replaced as the script selects them.
    axis: int = 0
    deal_rows: bool = True
    noise_mode: Literal["keyed", "keyed with dropout", "flat"] = "keyed"
    # The relative size of a random change to the weights: the lead's at the start, another run's at every step.
    perturbation: float = 0.0
    traced_step: int | None = None


@dataclass
class Difference:
    name: str
    error: float
    reference: float
    own: float
    product: float


@dataclass
class StepReport:
    optimizer: str
    rate: float
    # The gradient's norm before clipping, over the limit.
    unclipped: float | None = None
    gradients: list[Difference] = field(default_factory=list)
    updates: list[Difference] = field(default_factory=list)


@dataclass
class Input:
    """A tensor that went into a module or, with no loader, met the model's output."""

    step: int
    key: str
    file: str
    ids: list[int]
    # A call without gradients may be an evaluation, so it can confirm the alignment but not refute it.
    optional: bool
    at: Frame | None


@dataclass
class Traced:
    """A module's output and its gradient, summed up for each sample along each axis that may be the samples'."""

    module: str
    kind: str
    key: str
    ids: list[int]
    shape: list[int]
    outermost: bool
    built_at: Frame | None
    called_at: Frame | None
    # By axis, then by sample.
    values: dict[int, list[list[float]]] = field(default_factory=dict)
    # Each sample's first and last few values. Where the sides pad to other lengths, one of the two is not padding.
    starts: dict[int, list[list[float]]] = field(default_factory=dict)
    ends: dict[int, list[list[float]]] = field(default_factory=dict)
    gradients: dict[int, list[list[float]]] = field(default_factory=dict)
    # The gradient's norm in each of an output's few columns.
    columns: list[list[float]] = field(default_factory=list)
    backward_order: int | None = None
    # Sums over all of it, which add up over the ranks however its rows are divided.
    totals: list[float] = field(default_factory=list)


@dataclass
class Report:
    rank: int = 0
    steps: list[StepReport] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    # Why no proof can rest on this run, and why no accusation can.
    obstacles: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    neutralised: list[str] = field(default_factory=list)
    traced: list[Traced] = field(default_factory=list)
    loss_at: Frame | None = None
    # The gradient's norm after backward, and as it enters the first reduction.
    local_norms: list[float] = field(default_factory=list)
    sketch: list[float] = field(default_factory=list)
