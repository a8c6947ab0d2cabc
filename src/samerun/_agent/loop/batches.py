"""Which samples a replica is training on right now.

What was fetched is not what is trained on: frameworks read ahead, fetch all of a step's micro-batches at
once, and evaluate between steps. So batches wait in a queue until a forward and a backward pass use them.
"""

import collections
import copy
import functools
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import DataLoader

from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import PerReplica, Signal, contained, position
from samerun._agent.user_code import Stack, user_stack
from samerun._tensors.access import tensors_in
from samerun._tensors.sample_axis import rows_of

Use = Literal["waiting", "evaluated", "forwarded", "trained"]
_LONGEST_QUEUE = 4096
_MOST_HELD = 8
_EMPTY: DataLoader[Any] = DataLoader(())  # type: ignore[arg-type]

# For each part that `nn.DataParallel` has made: its rows, and the sizes of all parts.
scattered: ByIdentity[tuple[range, list[int]]] = ByIdentity()


@dataclass(eq=False)
class Pass:
    """One iteration over a loader. It keeps neither the loader nor its data set alive."""

    number: int
    # The loader, and then any stand-in that lives as long as the iterator.
    loaders: list[weakref.ref[Any]]
    built_at: Stack
    iterated_at: Stack
    # One rank reads for all, and hands out slices.
    dispatched: bool = False
    iterator: weakref.ref[Any] | None = None
    begun_without_gradients: bool = False
    complete: bool = False
    delivered: int = 0
    recognised: bool = False
    reader: threading.Thread = field(default_factory=threading.current_thread)
    # Of one that another thread reads ahead: the training thread was seen to take its batches.
    handed_over: bool = False
    uses: set[Use] = field(default_factory=set)
    queue: collections.deque["Batch"] = field(default_factory=lambda: collections.deque(maxlen=_LONGEST_QUEUE))

    @property
    def loader(self) -> Any:
        """An empty one, once the script has dropped both the loader and its iterator."""
        for reference in self.loaders:
            if (loader := reference()) is not None:
                return loader
        return self._empty_loader

    @functools.cached_property
    def _empty_loader(self) -> Any:
        """Each pass has its own, since listeners keep notes by loader."""
        return copy.copy(_EMPTY)

    @property
    def evaluates(self) -> bool:
        return "evaluated" in self.uses and "trained" not in self.uses

    @property
    def abandoned(self) -> bool:
        return self.iterator is not None and self.iterator() is None


@dataclass(eq=False)
class Batch:
    """A micro-batch: from a loader's pass, or, with no `source`, the rows that went into a model."""

    size: int
    source: Pass | None = None
    indices: list[int] | None = None
    # What listeners noted while it was fetched, perhaps in a loader worker.
    notes: dict[str, Any] = field(default_factory=dict)
    # Set, until it has been announced, where the samples are only known as rows of these.
    rows: list[Tensor] = field(default_factory=list)
    loosened_rows: list[weakref.ref[Tensor]] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    stack: Stack = ()
    use: Use = "waiting"
    trained_in_step: int = -1
    tensors: list[weakref.ref[Tensor]] = field(default_factory=list)

    # Its rows that last went into a model, where the script cuts it into micro-batches itself.
    part: range | None = None
    # The sizes of those that `nn.DataParallel` has cut it into.
    parts: list[int] = field(default_factory=list)

    def loosen(self) -> None:
        """Leave it to the script whether its rows live on."""
        if self.rows:
            self.loosened_rows, self.rows = list(map(weakref.ref, self.rows)), []

    def hold(self) -> None:
        rows = [tensor for reference in self.loosened_rows if (tensor := reference()) is not None]
        if rows and len(rows) == len(self.loosened_rows):
            self.rows = rows
        self.loosened_rows = []

    def holds(self, inputs: list[Tensor]) -> bool:
        for tensor in inputs:
            whole = tensor._base
            for reference in self.tensors:
                if (own := reference()) is not None and (own is tensor or own is whole):
                    self.part = None if whole is None else self._rows_in(tensor, whole)
                    return True
        return False

    def find_part(self, inputs: list[Tensor]) -> None:
        """Where the inputs are cut from a copy of it, such as the one on a GPU."""
        for tensor in inputs:
            if (found := scattered.get(tensor)) and sum(found[1]) == self.size:
                self.part, self.parts = found
                return
            if tensor._base is not None and (rows := self._rows_in(tensor, tensor._base)):
                self.part = rows
                return
        if any(not tensor.is_nested and tensor.shape[:1] == (self.size,) for tensor in inputs):
            self.part = None

    def _rows_in(self, view: Tensor, whole: Tensor) -> range | None:
        if not view.dim() or view.is_nested or view.stride()[:1] != whole.stride()[:1]:
            return None
        if not 0 < len(view) < len(whole) == self.size or not whole.stride(0):
            return None
        start = view.storage_offset() // whole.stride(0)
        return range(start, start + len(view))


delivered: Signal[[Batch]] = Signal()
trained: Signal[[Batch]] = Signal()
evaluated: Signal[[Batch]] = Signal()


class Feed:
    def __init__(self) -> None:
        self.passes: list[Pass] = []
        self.passes_begun = 0
        self.loose_batches = 0
        self._loose: Batch | None = None
        # The thread that trains.
        self.trainer: threading.Thread | None = None

    def begin(self, source: Pass) -> None:
        self.passes_begun += 1
        self.passes = [old for old in self.passes if old.queue and not self._is_stale(old, source)]

    def asking(self, source: Pass) -> None:
        """The script wants another batch, so it is done with those that it has used."""
        # A thread that reads ahead knows nothing of that.
        if self.trainer is threading.current_thread():
            for other in self.passes:
                self._retire(other, ("evaluated", "trained") if other is source else ("evaluated",))

    def taking(self) -> None:
        """The same, where the batch may come from another thread."""
        for source in self.passes:
            if source.reader is not self.trainer:
                source.handed_over = True
                self._retire(source, ("evaluated", "trained"))

    def end(self) -> None:
        """Lightning knows a loader's length, so it never asks for the batch after an evaluation's last."""
        for source in self.passes:
            self._retire(source, ("evaluated",))

    def deliver(self, batch: Batch, data: Any) -> None:
        source = batch.source
        assert source is not None
        source.reader = threading.current_thread()
        batch.tensors = [weakref.ref(t if t._base is None else t._base) for _, t in tensors_in(data)]
        source.queue.append(batch)
        if len(source.queue) > _MOST_HELD:
            # No model takes them, as when a script reads through its data for statistics.
            source.queue[-_MOST_HELD - 1].loosen()
        source.delivered += 1
        if source not in self.passes:
            self.passes.append(source)
        delivered(batch)

    def forward(self, inputs: list[Tensor], training: bool) -> None:
        if training or self.trainer is None:
            self.trainer = threading.current_thread()
        current = [batch for source in self.passes if (batch := self._settle(source, inputs, training))]
        for batch in current:
            if not batch.holds(inputs) or any(tensor in scattered for tensor in inputs):
                batch.find_part(inputs)
            if batch.use == "waiting" or (training and batch.use == "evaluated"):
                self._mark(batch, "forwarded" if training else "evaluated")

    def forward_loose(self, inputs: list[Tensor]) -> None:
        """Keep a model's inputs, in case that no loader accounts for the next backward pass."""
        for source in self.passes:
            if source.queue and source.queue[0].use != "waiting":
                return
        if not (rows := rows_of([tensor for tensor in inputs if not tensor.requires_grad])):
            return
        if self._loose is None or self._loose.size != len(rows[0]):
            self._loose = Batch(len(rows[0]), shape=tuple(rows[0].shape), stack=user_stack())
        self._loose.rows = [*self._loose.rows, *rows][-8:]

    @contained
    def backward(self) -> None:
        self.trainer = threading.current_thread()
        # Which of several threads began to read first is chance.
        sources = sorted(
            self.passes, key=lambda one: [] if one.reader is self.trainer else [f[:2] for f in one.built_at]
        )
        used = [batch for source in sources if source.queue for batch in self._in_use(source)]
        if self._loose is not None and not used:
            used = [self._loose]
            self.loose_batches += 1
        self._loose = None
        here = position()
        for batch in used:
            if batch.use != "trained":
                batch.trained_in_step = here.steps
                here.samples += batch.size
                self._mark(batch, "trained")
                trained(batch)
                batch.rows = []

    def current(self) -> Batch | None:
        """The loader batch that the script is working on, before or after its forward pass."""
        found = (self._settle(source, [], True) for source in reversed(self.passes))
        return next((batch for batch in found if batch is not None), None)

    def _in_use(self, source: Pass) -> list[Batch]:
        # Modules that are never called, such as one used through its weights alone, leave a batch waiting.
        unseen = source.queue[0].use == "waiting" and self._loose is None and self._is_plausible(source, True)
        used: list[Batch] = []
        # A copy, since another thread may be adding to it.
        for batch in source.queue.copy():
            if batch.use == "waiting" and not (unseen and not used):
                break
            used.append(batch)
        return [] if source.evaluates and source.complete else used

    def _settle(self, source: Pass, inputs: list[Tensor], training: bool) -> Batch | None:
        queue = source.queue
        for match in queue.copy() if inputs else ():
            if match.holds(inputs):
                source.recognised = True
                if queue[0] is not match:
                    self._retire(source, ("evaluated", "trained"), until=match)
                while queue[0] is not match and queue[0].use == "waiting":
                    queue.popleft()
                return match
        if source.reader is not (self.trainer or source.reader):
            return self._settle_prefetched(source, bool(inputs), training)
        if not queue or not self._is_plausible(source, training):
            return None
        if training and len(queue) > 1 and queue[0].trained_in_step == position().steps:
            queue.popleft()
        if queue[0].use == "forwarded" and queue[-1].use == "waiting" and source.delivered > 1 and inputs:
            # Several batches may be forwarded before one backward pass.
            return queue[0] if source.recognised else next(batch for batch in queue if batch.use == "waiting")
        return queue[0]

    def _settle_prefetched(self, source: Pass, is_called: bool, training: bool) -> Batch | None:
        """How far the reader has come says nothing, so its batches are taken in turn."""
        if is_called and not source.handed_over and not source.recognised and len(source.queue) > 1:
            self._retire(source, ("evaluated", "trained"), until=source.queue[1])
        waiting = [other for other in self.passes if other.queue and other.reader is not self.trainer]
        fitting = [other for other in waiting if not (other.evaluates if training else "trained" in other.uses)]
        # A reader that goes on into the next pass has the last one's batches taken first.
        alike = [other for other in fitting if other.built_at == source.built_at or other.reader is source.reader]
        first = next((other for other in alike if other.reader is alike[-1].reader), None)
        return source.queue[0] if source is first else None

    def _is_plausible(self, source: Pass, training: bool) -> bool:
        """Whether a forward pass whose inputs are not recognised may still come from this pass."""
        if source.queue[0].use in ("forwarded", "trained"):
            return True
        if training and source.evaluates and source.delivered > 1:
            return False
        called_no_model = source.begun_without_gradients and not source.uses
        if training and called_no_model and any(p.queue and not p.begun_without_gradients for p in self.passes):
            return False
        return not source.abandoned and (not source.complete or "trained" in source.uses)

    def _is_stale(self, old: Pass, new: Pass) -> bool:
        if self.trainer is not None and {old.reader, new.reader} != {self.trainer}:
            return old.loader is new.loader and old.reader is not new.reader
        tensors = (reference() for batch in old.queue for reference in batch.tensors)
        # As after a `break`. Only a batch that the script still has could be recognised.
        if old.abandoned and old.queue[0].use == "waiting" and all(tensor is None for tensor in tensors):
            return True
        unused = "trained" not in old.uses and "forwarded" not in old.uses
        return (old.abandoned or old.loader is new.loader) and (unused or old.queue[-1].use == "trained")

    @staticmethod
    def _mark(batch: Batch, use: Use) -> None:
        batch.use = use
        if batch.loosened_rows:
            batch.hold()
        if batch.source is not None:
            batch.source.uses.add(use)

    @staticmethod
    def _retire(source: Pass, uses: tuple[Use, ...], until: Batch | None = None) -> None:
        while source.queue and source.queue[0].use in uses and source.queue[0] is not until:
            batch = source.queue.popleft()
            if batch.use == "evaluated":
                evaluated(batch)


feed = PerReplica(Feed)
