"""The events in a record. Digests are CRC-32s, and a `site` is the number of a `Site` event.

Plain dataclasses, because the recorder writes them inside the user's job, where only the standard library is sure
to exist. A field with a default may be added within a format version; any other change needs a new one.
"""

from dataclasses import dataclass, field
from typing import Literal

from samerun._core.findings import LibraryLine

FORMAT = 1
NO_SITE = -1
# How many samples a record describes.
MOST_TRAINED = 40_000
MOST_EVALUATED = 20_000
# The draws before this many backward passes are recorded, and permutations for longer.
MOST_WINDOWS = 48
# `Status.inside` of a rank that is leaving its process group.
LEAVING = "destroy_process_group"
# In a `Setup`: the group of torch's own switches, and what follows the commit of a tree with changes.
TORCH = "torch"
DIRTY = " with changes"


@dataclass
class Process:
    """The first event. The rank and world size are the launcher's; `Group` says what torch made of them."""

    pid: int
    host: str
    started: float
    command: str
    torch: str
    rank: int | None = None
    world: int | None = None
    # How often torchrun has restarted it on this node, and SLURM has requeued its job.
    restart: int = 0
    replica: str | None = None
    # The same in all processes under one `samerun record`.
    launch: str = ""
    is_checked: bool = False


@dataclass
class Setup:
    """What the process runs on, at its first step. One process on each node writes it."""

    python: str
    # The versions of the distributions that were imported; and a column of digests, of the names of all that are there.
    packages: dict[str, str] = field(default_factory=dict)
    installed: str = ""
    # Of the script's checkout under "", and of any other under a package that is imported from it.
    commits: dict[str, str] = field(default_factory=dict)
    # Digests: of the source of each of the user's packages, and of the arguments that are not whole numbers.
    code: dict[str, int] = field(default_factory=dict)
    arguments: int = 0
    # By what holds them, such as "TrainingArguments".
    settings: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass
class Site:
    """The user's frames at some call, innermost first: file, line, function, column and end column."""

    id: int
    frames: list[tuple[str, int, str, int | None, int | None]]
    # The lines of libraries that the innermost was running.
    inside: list[LibraryLine] = field(default_factory=list)


@dataclass
class Group:
    rank: int
    world: int
    backend: str
    site: int
    formed: float = 0.0


@dataclass
class Parallel:
    """A wrapper or schedule that spreads a model over these ranks. With "rows", each gives it a part of a batch."""

    kind: Literal["ddp", "fsdp", "tensor", "pipeline", "join", "rows"]
    ranks: list[int]
    site: int


@dataclass
class Replicated:
    """A tensor that a split layer took to be equal on `ranks`: its norm and two projections. Calls count from one."""

    window: int
    call: int
    site: int
    ranks: list[int]
    sketch: list[float]


@dataclass
class Weight:
    """A parameter or buffer as it was when training began."""

    name: str
    shape: list[int]
    digest: int
    mean: float | None
    deviation: float | None
    dtype: str
    site: int = NO_SITE
    buffer: bool = False
    frozen: bool = False
    sharded: bool = False
    # Of a DTensor: this rank's place along each axis of the mesh that it is sharded over.
    shard: list[int] = field(default_factory=list)
    loaded: bool = False
    tied_to: str | None = None


@dataclass
class Model:
    key: str
    name: str
    device: str
    site: int
    weights: list[Weight]
    # The last `load_state_dict` on it or around it, and how many of that call's keys fitted nothing.
    load_site: int = NO_SITE
    unexpected_keys: int = 0
    # Earlier models that turned out to be parts of this one.
    absorbed: list[str] = field(default_factory=list)


@dataclass
class Optimizer:
    """Written at its first step. Tensors are named "model key/name"."""

    id: int
    name: str
    site: int
    step_site: int
    frameworks: list[str]
    holds: list[str]
    built_in: bool
    # Its tensors that are in no model and have no gradient.
    stale: int = 0
    # Parameters that have a gradient and are in no optimizer.
    orphans: list[str] = field(default_factory=list)
    settings: dict[str, float] = field(default_factory=dict)
    # Of a backward pass inside a module's forward, if that came last before the step.
    inner_backward_site: int = NO_SITE


@dataclass
class Toggled:
    """The statement that last froze or unfroze these weights before the step."""

    step: int
    site: int
    names: list[str]


@dataclass
class Called:
    """The weights in no optimizer whose modules were called before the first step. Only a check's record has it."""

    names: list[str]


@dataclass
class Configured:
    """A framework that makes the loaders itself is given its settings here."""

    site: int


@dataclass
class Logged:
    """An evaluation gives a framework a value here. It `is_combined` if the framework is asked to do that."""

    site: int
    is_combined: bool
    loader_site: int


@dataclass
class Scheduler:
    optimizer: int
    name: str
    site: int


@dataclass
class Clip:
    norm: float | None
    limit: float | None
    site: int


@dataclass
class Step:
    """An optimizer step. Counts run from the start, so a long run can leave steps out."""

    index: int
    optimizer: int
    count: int
    samples: int
    rates: list[float]
    batch: int
    micro_batches: int
    ticks: int | None = None
    # The rest is measured at fewer steps. The digests are of each tensor's norm, shards left out.
    gradient_norm: float | None = None
    # Of this rank's shards alone.
    shard_gradient_norm: float | None = None
    gradients: int | None = None
    weights: int | None = None
    update: float | None = None
    # Of the sampled weights that had a gradient, the share that changed.
    changed: float | None = None
    clip: Clip | None = None
    barriers: int | None = None
    graph_size: int | None = None
    # Of the names of the tensors in `weights`. One rank may still have a model that another has freed.
    weighed: int | None = None
    # By a GradScaler, after an overflow.
    skipped: bool = False


@dataclass
class Detail:
    """Each tensor's norm just before a step's update."""

    step: int
    gradients: dict[str, float | None]
    weights: dict[str, float | None]


@dataclass
class Backward:
    """Where the first training steps called the model and `backward`, and whether through a DDP wrapper."""

    site: int
    forward_site: int
    through_wrapper: bool
    synchronised: bool
    # Set where the script cut a loader's batch, and this pass is for a part of it.
    rows: int | None = None


@dataclass
class NewGraph:
    """Under `check`: after `step` steps, operators near the loss were joined as they had not been before."""

    step: int


@dataclass
class Change:
    """Under `check`: at the step with index `step`, the part `what` of its signature differs from the last one seen."""

    step: int
    what: str


@dataclass
class Pass:
    """One iteration over a loader. `length` and `dataset` describe the data set behind any Subset."""

    id: int
    step: int
    loader_site: int
    site: int
    iterable: bool
    length: int | None = None
    own_length: int | None = None
    batches: int | None = None
    dataset: int | None = None
    shuffles: bool = False
    replacement: bool = False
    workers: int = 0
    dispatched: bool = False
    sampler_site: int = NO_SITE
    # Of some of a Subset's indices.
    subset: int | None = None


@dataclass
class PassEnd:
    id: int
    samples: int


@dataclass
class EpochLost:
    """A framework kept an epoch's number from the sampler, or gave it an earlier one than the script had."""

    how: Literal["withheld", "set back"]
    step: int
    site: int


@dataclass
class Draws:
    """The draws at one site, between two backward passes or within one fetch. The rest describes the first."""

    site: int
    name: str
    kind: Literal["dropout", "noise", "choice", "permutation"]
    state: int
    shape: list[int]
    calls: int = 1
    numbers: int = 0
    window: int = 0
    step: int = 0
    with_gradients: bool = True
    seed: int | None = None
    seed_site: int = NO_SITE
    offset: int = 0
    keyed: bool = False
    # The first numbers, scaled to one hex digit each.
    preview: str = ""


@dataclass
class Samples:
    """A micro-batch, from the pass `source` or, with none, as it reached a model.

    `fields` has one column of digests for each part of a sample, and `coarse` the same after rounding, both
    packed by `record.columns`. `shape` is set where the samples were taken to be the rows of a tensor.
    """

    source: int | None
    step: int
    size: int
    window: int = 0
    training: bool = True
    indices: list[int] | None = None
    fields: list[str] = field(default_factory=list)
    coarse: list[str] = field(default_factory=list)
    shape: list[int] = field(default_factory=list)
    site: int = NO_SITE
    worker: int | None = None
    draws: list[Draws] = field(default_factory=list)
    seeded: bool = False
    # The sizes of the parts that `nn.DataParallel` cut it into.
    parts: list[int] = field(default_factory=list)


@dataclass
class Reduction:
    """A collective that combined ranks' values during or after an evaluation that began after `step` steps."""

    step: int
    name: str
    site: int
    # Of what this rank gave: a digest, its whole numbers if it is small (they may count samples), and its length.
    given: int | None = None
    counts: list[int] = field(default_factory=list)
    rows: int = 0


@dataclass
class FilesRead:
    """After an evaluation and a barrier, the script read `count` new files whose names differ only in a number."""

    step: int
    count: int


@dataclass
class RowUse:
    """After an evaluation's gather, a tensor of `rows` rows was cut to `kept`, or summed (`kept` is None)."""

    step: int
    rows: int
    kept: int | None


@dataclass
class Skim:
    """After `step` steps the script went on without training. The last such event holds."""

    step: int
    # It began because of the time, not the samples.
    slow: bool = False
    leapt: bool = False
    may_leave_early: bool = False
    unrecorded_loader: bool = False
    # Steps were leapt over without reading their samples, so the epochs are not the real run's.
    unread_stream: bool = False
    schedule_doubt: str = ""
    gave_up: str = ""
    # The wall time of the real steps before it, and the `time.time()` at which it began.
    trained_seconds: float = 0.0
    began: float = 0.0


@dataclass
class Checkpoint:
    """Under `--resume-at`: a save after `step` steps, or a load, of the file `name`, before the first."""

    action: Literal["save", "load"]
    step: int
    site: int
    name: str = ""


@dataclass
class Kept:
    """Part of a `Moment`: a tensor that outlives a step, and that no optimizer holds."""

    name: str
    kind: Literal["buffer", "weight", "copy", "scale", "loose"]
    site: int
    shape: list[int]
    # From the start of the step to just before its update.
    digests: list[int]
    # As first seen in the step, where they are few.
    values: str = ""
    follows_weights: bool = False
    # Only in the steps that end the unbroken run: whether what it held when they began went into a loss, and whether
    # it went into what it holds now.
    reaches_loss: bool = False
    is_carried: bool = False


@dataclass
class Moment:
    """Under `--resume-at`: just before an update. All but `data` is kept only near the start and a checkpoint."""

    step: int
    optimizer: int
    # Where the step's samples were read, and a digest of them.
    site: int
    data: int | None = None
    # For each site that drew: the site, its generator's state, and where that was seeded.
    draws: list[tuple[int, int, int]] = field(default_factory=list)
    weights: int | None = None
    kept: list[Kept] = field(default_factory=list)
    state: int | None = None
    rates: list[float] = field(default_factory=list)
    ticks: int | None = None
    forecast: list[float] = field(default_factory=list)


@dataclass
class Hooks:
    """The hooks that attached since the last such event; and those whose target is missing, with what each is for."""

    attached: list[str]
    missing: dict[str, str] = field(default_factory=dict)


@dataclass
class Note:
    """Something that samerun did, or could not do, in this process."""

    topic: str
    text: str


@dataclass
class End:
    how: Literal["finished", "stopped", "crashed"]
    time: float
    error: str = ""
    site: int = NO_SITE
    # The error came out of a collective, so its cause may be on another rank.
    communicating: bool = False


@dataclass
class Status:
    """Rewritten in place at the head of the file, so that it survives a kill and shows a live run's progress."""

    steps: int = 0
    backwards: int = 0
    samples: int = 0
    collectives: int = 0
    batches: int = 0
    inside: str = ""
    site: int = NO_SITE
    ended: str = ""
    # When this was written, since 1970.
    milliseconds: int = 0


Event = (
    Process | Site | Group | Parallel | Replicated | Model | Optimizer | Scheduler | Step | Detail
    | Backward | NewGraph | Change | Pass | PassEnd | Draws | Samples | Reduction | FilesRead | RowUse | Skim
    | Checkpoint | Moment | Toggled | Called | Configured | Logged | Hooks | Note | End | Setup | EpochLost
)  # fmt: skip
