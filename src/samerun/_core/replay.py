"""What samerun tells a replayed process, and what that process reports. Both go through the private folder.

Steps are counted in *turns*, which are the steps that both sides have: a last batch that only one side trains on has
no turn. Samples are known by *ids*. A positive id is one place in one step, and a negative one is dealt several times.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from samerun._core.findings import LibraryLine

# File, line, function, column and end column.
Frame = tuple[str, int, str, int | None, int | None]
# How a draw is made alike on both sides: by the sample along that axis, once for the batch, by a loop over the rows,
# as often as such a loop likes for a row, with one number for all of it (or no dropout), or not at all.
Pairing = int | Literal["shared", "rows", "in rows", "flat", "own"]
# For each part of a sample: a digest, and of floats their mean, their root mean square and a projection.
Summary = list[list[float]]
Phase = Literal["inputs", "model", "loss", "gradients", "after"]
# In the place of an axis: the first holds several views of the batch, one after the other.
VIEWS = -1
# A large model's tensors with more elements than this are folded into so many numbers.
LARGEST_UNFOLDED, FOLDED = 1024, 512
# Begins the name under which a pin's lead leaves the numbers of a moment.
SUMS = "sums of "
METRIC = "the scheduler's metric"
# Begins the lines of the values that Lightning collects, which the user may never be shown.
COLLECTED = "collected:"
PADDED_LOSS = "the rows that pad the last batch of Trainer's `eval_loss`"


@dataclass
class Deal:
    """One loader's samples on one rank. Past the table, batches of `size` go to the `width` ranks in turn."""

    # Where its training passes are built and read. Empty for a loop that has no loader.
    loops: list[str]
    # The numbers of passes at those places that do not train.
    untrained: list[int]
    # Ids by rank, pass and batch.
    table: list[list[list[list[int]]]]
    place: int
    width: int
    size: int
    # One rank reads for all.
    dispatched: bool = False
    augmented: bool = False
    # Past the table too, ranks can be dealt other samples of a step, or all batches the same few.
    interleaved: bool = False
    pool: int = 0
    # If set, batches are `nested` in blocks of this size.
    block: int = 0
    # This rank's batches in a step.
    each_step: int = 1


def nested(ids: list[int], block: int) -> list[int]:
    """Consecutive ids, so that each has the same mirror image and neighbours whichever whole blocks make its batch.

    Each block lies in the middle of the one before. Its first sample comes again just after it, where that one goes on.
    """
    if block < 2 or len(ids) % block:
        return ids
    order: list[int] = []
    for start in reversed(range(0, len(ids), block)):
        first, *rest = ids[start : start + block]
        order = [-first, *rest[: block // 2 - 1], *order, -first - block, *rest[block // 2 :]]
    return order


@dataclass
class Call:
    """A torch function that the script called in the traced step, with its plain arguments by place or name."""

    name: str
    phase: Phase
    scalars: dict[str, Any]
    at: Frame | None
    module: str = ""
    built_at: Frame | None = None
    # The weight or state that it changes in place.
    writes: str = ""
    # One of its operands was drawn, and not worked out from samples or weights.
    on_noise: bool = False
    # The lines of libraries that `at` was running. Only the candidate notes them, here and in `Traced`.
    inside: list[LibraryLine] = field(default_factory=list, repr=False, compare=False)


@dataclass
class Pinning:
    """The lead is, or was, run for a pin: it leaves `width` sums of each tensor, and no sample."""

    width: int
    # The folder for this side's own samples. With `supplied`, they are taken from there: by the lead's id, their own.
    supply: str = ""
    supplied: dict[int, int] | None = None
    # With no loader: those that the lead made. Another only happens to have as many rows as a batch.
    selections: list[str] = field(default_factory=list)


@dataclass
class Instructions:
    """The `lead` saves all that it does in `store`. Any other run compares itself with that, and then follows it."""

    lead: bool
    store: str
    output: str
    # Half-open ranges of the turns that are compared. In the others the weights stand still.
    ranges: list[tuple[int, int]]
    # This side's steps that have no turn, and the turns that follow such a step on either side.
    unpaired: list[int]
    resumed: list[int]
    # Turns whose batch is one sample over and over, so that their gradient is not applied.
    still: list[int]
    # By rank.
    deals: list[list[Deal]]
    # The stacks of draws that recur in training, and are first made before the first batch.
    early_draws: list[str]
    # This side's seeds that stand for others of the reference's.
    seeds: list[tuple[int, int]]
    # With no loader, or one that gives whole batches: the samples' axis.
    axis: int = 0
    # A side's own samples are described, and then replaced by the lead's.
    substitute: bool = False
    # A permutation of a batch's rows is replaced by a turn of one place, under which `nested` keeps each partner.
    paired: bool = False
    pairings: dict[str, Pairing] = field(default_factory=dict)
    flat_noise: bool = False
    # ReLU's gradient sets in gradually.
    smooth: bool = False
    # The relative size of a random change to the weights: the lead's at the start, another run's at every step.
    perturbation: float = 0.0
    # The lead's, for a run that cannot be given the lead's weights and so makes the same change itself.
    leads_perturbation: float = 0.0
    # Large tensors are folded. These are copied too: as they start, and whenever they have moved.
    folds: bool = False
    copied_at_start: list[str] = field(default_factory=list)
    copied_throughout: list[str] = field(default_factory=list)
    # A side holds weights in 16 bits.
    widens: bool = False
    traced_turn: int | None = None
    # The calls whose outputs are spoiled, to see which reported numbers come from them.
    spoiled: list[str] = field(default_factory=list)
    # Known causes, undone: a factor for the loss, and calls with the arguments that they get instead.
    loss_factor: float = 1.0
    amended: list[tuple[Call, dict[str, Any]]] = field(default_factory=list)
    # Instead of training, describe the samples that each data set holds.
    census: bool = False
    # Each replica's ranks by pipeline stage; and for the key of a stage's model, that of the lead's.
    pipelines: list[list[int]] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    # A side is compared with itself, to see whether compiling changes its steps.
    alone: Literal["eager", "compiled"] | None = None
    pin: Pinning | None = None


@dataclass
class Difference:
    """Norms: of the gap, the reference's tensor and this side's; and their inner product."""

    name: str
    error: float
    reference: float
    own: float
    product: float
    # Where the others describe a move: the norm of the tensor that moved.
    size: float = 0.0


@dataclass
class Start:
    """A tensor that is not the lead's when training begins. Pairs are the reference's, and this side's."""

    name: str
    kind: str
    error: float
    correlation: float
    elements: int
    means: tuple[float, float]
    deviations: tuple[float, float]
    at: Frame | None


@dataclass
class Moved:
    """A tensor that is not the lead's when a turn begins, although it was at the last."""

    turn: int
    kind: str
    difference: Difference
    at: Frame | None


@dataclass
class StepReport:
    turn: int
    optimizer: str
    # None stands for a batch that was not dealt.
    ids: list[int | None]
    # Places in the report's `tables` and `groupings`.
    facts: int = 0
    grouping: int = 0
    settings: list[dict[str, Any]] = field(default_factory=list)
    # How many of its tensors the optimizer has state for.
    remembered: int = 0
    loss: float | None = None
    norm: float | None = None
    # The gradient's norm before clipping, and the limit.
    clip: tuple[float, float] | None = None
    gradients: list[Difference] = field(default_factory=list)
    # Only those that are not the lead's to the last bit.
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
    inside: list[LibraryLine] = field(default_factory=list)


@dataclass
class Contribution:
    """A few values of what one backward pass of the traced step gave each weight."""

    # The `backward` or, if `is_zeroed`, the `zero_grad` that came after it and before the step.
    at: Frame | None
    inside: list[LibraryLine]
    is_zeroed: bool = False
    values: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class DrawSite:
    """The draws at one place, which is named by its module and its order there."""

    kind: str
    in_module: bool
    with_gradients: bool
    turns: int = 0
    # For some batches: the samples, the axis that was taken to hold them or -1, and then the draw's shape.
    shapes: list[list[int]] = field(default_factory=list)
    # For some batches: the samples, and the calls.
    calls: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class ModelCall:
    """The calls of a model from one line."""

    at: Frame | None
    trains: bool = False
    turns: list[int] = field(default_factory=list)
    # The turns in which its input was not that of the turn before.
    varied: int = 0


@dataclass
class Line:
    """A line that the script printed, logged or wrote, after `turn` turns."""

    turn: int
    text: str
    at: Frame | None


@dataclass
class Sample:
    """As this side's own code made it."""

    loader: int
    id: int
    summary: Summary
    # It was fetched at the lead's index.
    indexed: bool = False
    # With no loader: the selection that each part comes from.
    selections: list[str] = field(default_factory=list)


@dataclass
class Census:
    """What a data set holds, with every draw in it giving the numbers of `key`."""

    loader: int
    key: int
    samples: list[Summary]
    complete: bool


@dataclass
class Sampled:
    """The indices that a side's own sampler gave in one pass, and how it chooses them."""

    loader: int
    indices: list[int]
    length: int
    weights: int | None
    # Those that it chooses from, if the data set is a Subset.
    subset: list[int] | None = None
    complete: bool = False


@dataclass
class ModuleOutput:
    """Of a compiled module, against its eager output. `order` is that in which the calls ended."""

    gap: Difference
    order: int
    kind: str
    at: Frame | None


@dataclass
class Report:
    rank: int = 0
    ending: Literal["stopped", "finished", "crashed"] = "stopped"
    # How many turns it took, compared or not.
    turns: int = 0
    steps: list[StepReport] = field(default_factory=list)
    # Facts, such as a dropout rate, with the values that each had in a turn; and where each was first seen.
    tables: list[dict[str, list[Any]]] = field(default_factory=list)
    last_facts: dict[str, list[Any]] = field(default_factory=dict)
    places: dict[str, Frame] = field(default_factory=dict)
    places_inside: dict[str, list[LibraryLine]] = field(default_factory=dict)
    # An optimizer's tensors, by group.
    groupings: list[list[list[str]]] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    moved: list[Moved] = field(default_factory=list)
    # Tensors that differ from the lead's, which left only a fold of them, with their numbers of elements.
    uncopied_at_start: dict[str, int] = field(default_factory=dict)
    uncopied_later: dict[str, int] = field(default_factory=dict)
    # The tensors whose first values came from a file, with whether they are frozen.
    loaded: dict[str, bool] = field(default_factory=dict)
    # The kind of each tensor that was compared, and the state that moved on this side.
    kinds: dict[str, str] = field(default_factory=dict)
    moving: list[str] = field(default_factory=list)
    # Digests of the draws before training, and what last filled each weight.
    setup: list[int] = field(default_factory=list)
    initialisers: dict[str, str] = field(default_factory=dict)
    draws: dict[str, DrawSite] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)
    sampled: list[Sampled] = field(default_factory=list)
    censuses: list[Census] = field(default_factory=list)
    # With no loader: digests of all the rows that each selection chooses from.
    sources: dict[str, list[int]] = field(default_factory=dict)
    model_calls: dict[str, ModelCall] = field(default_factory=dict)
    lines: list[Line] = field(default_factory=list)
    # Where a framework pads an evaluation's last batch: one rank's batch, and all ranks' together.
    evaluation_batch: tuple[int, int] | None = None
    inputs: list[Input] = field(default_factory=list)
    # Why no proof can rest on this run, and why no accusation can.
    obstacles: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    # What it keeps or changes in shards that could not be set beside the lead's.
    has_flat_copy: bool = False
    late_shards: list[str] = field(default_factory=list)
    neutralised: list[str] = field(default_factory=list)
    # The ways in which it would have computed in 16 bits, and where.
    arithmetic: dict[str, Frame | None] = field(default_factory=dict)
    # The plain settings of its data set, collator and transforms, by "Class.name".
    pipeline: dict[str, str] = field(default_factory=dict)
    traced: list[Traced] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    compiled_at: Frame | None = None
    outputs: list[ModuleOutput] = field(default_factory=list)
    loss_at: Frame | None = None
    loss_in: list[LibraryLine] = field(default_factory=list)
    # Where it is last multiplied or divided.
    loss_scaled_at: Frame | None = None
    loss_scaled_in: list[LibraryLine] = field(default_factory=list)
    # The gradient's norm after backward, and as it enters the first reduction.
    local_norms: list[float] = field(default_factory=list)
    sketch: list[float] = field(default_factory=list)
    contributions: list[Contribution] = field(default_factory=list)
    # The same values of the gradient that the optimizer got, and whether a library added that up outside `.grad`.
    stepped_with: dict[str, list[float]] = field(default_factory=dict)
    library_accumulates: bool = False
