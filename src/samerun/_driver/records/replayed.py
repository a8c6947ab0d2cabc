"""What the replay measured, for the rules to explain. It holds norms and names, and no tensor."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from samerun._core.findings import Coverage, FirstStep, Location, Part
from samerun._core.operators import Suspect


@dataclass
class Compared:
    """One tensor on the candidate's worst rank against the reference's: norms, and their inner product."""

    name: str
    error: float
    reference: float
    own: float
    product: float
    floor: float = 0.0
    tolerance: float = 0.0

    @property
    def differs(self) -> bool:
        return not self.error <= self.tolerance

    @property
    def ratio(self) -> float:
        """The multiple of the reference's tensor that is nearest to the candidate's."""
        return self.product / self.reference**2 if self.reference else 1.0

    def is_multiple(self, ratio: float) -> bool:
        squared = self.own**2 - 2 * ratio * self.product + (ratio * self.reference) ** 2
        return math.sqrt(max(squared, 0.0)) <= max(1.0, abs(ratio)) * (self.tolerance + 1e-6 * self.reference)


def relative(tensors: list[Compared], measure: Literal["error", "floor", "tolerance"] = "error") -> float:
    """Over all of them as one vector, against the reference's norm."""
    size = math.hypot(*(tensor.reference for tensor in tensors))
    total = math.hypot(*(getattr(tensor, measure) for tensor in tensors))
    return total / size if size else 0.0 if not total else math.inf


@dataclass
class ReplayedStep:
    index: int
    optimizer: str
    gradients: list[Compared]
    # From equal gradients and equal learning rates.
    updates: list[Compared]
    # The candidate's, over the reference's: its own learning rate, and its gradient's norm before clipping.
    rate_ratio: float = 1.0
    unclipped_ratio: float | None = None
    # It is off by no more than a ReLU that happens to flip makes it, and does not stay off.
    excused: bool = False

    @property
    def gradients_differ(self) -> bool:
        if self.excused:
            return False
        unclipped = self.unclipped_ratio is not None and abs(self.unclipped_ratio - 1) > 0.01
        return unclipped or any(tensor.differs for tensor in self.gradients)

    @property
    def differs(self) -> bool:
        return self.gradients_differ or any(tensor.differs for tensor in self.updates)


@dataclass
class Parting:
    """The first module at which the sides differ. In backward, the loss is the module with no name."""

    direction: Literal["inputs", "forward", "backward"]
    module: str
    kind: str
    error: float
    built_at: Location | None = None
    called_at: Location | None = None


Topic = Literal[
    "sample", "input", "missing", "sampling", "start", "model", "ties", "state", "dropout", "draw", "loss", "mode",
    "frozen", "optimizer", "stale", "rate", "pace", "length", "reported", "shard", "batch", "lost",
]  # fmt: skip


@dataclass
class Gap:
    """One thing that the sides were found to do differently: `what` is `own` here, and `theirs` on the reference."""

    topic: Topic
    what: str
    own: str
    theirs: str
    # Counted from 0. None where it holds from the start, or of the whole run.
    step: int | None = None
    at: Location | None = None
    also: Location | None = None
    rank: int = 0
    # The tensors concerned, as "model key/name".
    names: list[str] = field(default_factory=list)
    # Whether the step agrees once the candidate is given the reference's value. None where that was not tried.
    confirmed: bool | None = None
    # Every pass gives it the reference's value, as soon as that is compared.
    is_overwritten: bool = False


@dataclass
class CompiledSteps:
    """A side's first steps under `torch.compile`, against its eager ones."""

    side: str
    at: Location | None
    steps: int = 0
    # The first that differs, by how much, and in which gradients.
    step: int | None = None
    error: float = 0.0
    names: list[str] = field(default_factory=list)
    parting: Parting | None = None
    # Why they could not be compared, and why a difference may be none.
    obstacle: str = ""
    doubt: str = ""


@dataclass
class Replay:
    """`status` and `steps` are of the gradients and updates. The fields that describe a difference are of the first."""

    status: Literal["equal", "parted", "unproven"]
    reason: str = ""
    steps: list[ReplayedStep] = field(default_factory=list)
    neutralised: list[str] = field(default_factory=list)
    # How often each sample was repeated on the candidate, over how often on the reference.
    repetition: float = 1.0
    parting: Parting | None = None
    # For each rank and micro-batch, the factor between its samples' loss gradients and the reference's.
    loss_factors: list[list[float]] | None = None
    # How far the candidate's gradient moved when the same samples were dealt to other ranks.
    moved_by_redealing: float | None = None
    # For each rank, the factor by which its gradient changed between backward and the reduction.
    rescaled: list[float] | None = None
    loss_at: Location | None = None
    # Where the loss is last multiplied or divided.
    loss_scaled_at: Location | None = None
    # Another line of the user's than `loss_at` computes something between the model and the update.
    handled_by_the_user: bool = False
    # The steps only differ when the micro-batches hold other samples than the reference's.
    on_both_sides: bool = False
    # Those of `gaps` that account for the difference of the gradients.
    causes: list[Gap] = field(default_factory=list)
    # The replay again, with the cause of this one's difference neutralised. None where that could not be done.
    behind: "Replay | None" = None
    gaps: list[Gap] = field(default_factory=list)
    # What the replay alone has to say of each part, before any rule has named anything.
    parts: dict[Part, Coverage] = field(default_factory=dict)
    first_steps: list[FirstStep] = field(default_factory=list)
    # The numbers that the evaluations report have too many digits to be equal by chance.
    reports_agree: bool = False
    # Settings that differ and are no fault by themselves: of the data pipeline, and the precision.
    pipeline: list[Gap] = field(default_factory=list)
    arithmetic: Gap | None = None
    compiled: list[CompiledSteps] = field(default_factory=list)
    # Further evidence, by the code that it is for.
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def loss_in(self) -> str:
        """The distribution that makes the loss, where the user cannot edit it."""
        return self.loss_at.inside[0][0] if self.loss_at and self.loss_at.inside else ""

    @property
    def first_difference(self) -> ReplayedStep | None:
        differing = [step for step in self.steps if step.differs] if self.status == "parted" else []
        return next((step for step in differing if step.gradients_differ), differing[0] if differing else None)

    @property
    def unexplained(self) -> ReplayedStep | None:
        """The first step whose gradient differs, unless a gap accounts for that."""
        step = self.first_difference
        return step if step is not None and step.gradients_differ and not self.causes else None

    @property
    def rounds(self) -> list["Replay"]:
        return [self, *(self.behind.rounds if self.behind else ())]

    def about(self, *topics: Topic) -> list[Gap]:
        return [gap for gap in self.gaps if gap.topic in topics]


@dataclass
class WrongOperator:
    suspect: Suspect
    # The replayed step, once the CPU computes the suspects in the device's place.
    without: ReplayedStep
    # Other operators that the CPU computed too.
    others: list[str] = field(default_factory=list)


@dataclass
class Emulated:
    """The reference's first steps in a shorter arithmetic, against its own in float32."""

    arithmetic: str
    # Why there are no steps.
    obstacle: str = ""
    steps: list[ReplayedStep] = field(default_factory=list)
    products: int = 0
    # By tensor: the updates to single weights, and how many of them bfloat16 weights could not hold.
    updates: dict[str, tuple[int, int]] = field(default_factory=dict)
