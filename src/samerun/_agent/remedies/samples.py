"""An id for each sample of the batch that the script is training on."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from samerun._agent.loop import loaders, steps
from samerun._agent.loop.batches import Batch, feed
from samerun._agent.loop.signals import PerReplica, position
from samerun._agent.remedies import loading, replicas
from samerun._tensors.access import is_readable
from samerun._tensors.keyed import mix
from samerun._tensors.sample_axis import rows_of

_IDS = "remedy ids"
# More sizes than a full batch and an epoch's last one: ranks may then have different sizes in one step.
_MOST_SIZES = 2


class InHand(NamedTuple):
    """`token` is the same while the batch is. With no loader `batch` is None, and `ids` are empty at first."""

    token: Hashable
    ids: list[int]
    batch: Batch | None
    by_index: bool

    @property
    def may_be_shared(self) -> bool:
        """Ranks that hold parts of one model get the same data, and nothing has shown that these do not."""
        return not self.by_index and replicas.place() is None


class _Inputs:
    """What the last training forward pass was given."""

    def __init__(self) -> None:
        self.rows: list[Tensor] = []
        self.size = 0
        self.from_a_loader = False
        self.window = -1
        self.sizes: set[int] = set()
        self.content: int | None = None


_inputs = PerReplica(_Inputs)


def may_train(batch: Batch) -> bool:
    return batch.source is not None and not loading.evaluates(batch.source.loader)


def in_hand() -> InHand | None:
    """None during evaluation."""
    batch = feed().current()
    if batch is None or batch.source is None:
        # Between a loader's passes, there are no samples to draw for.
        size = 0 if _inputs().from_a_loader else _inputs().size
        return InHand(position().backwards, _slots(size, None) if size else [], None, False)
    if not may_train(batch) and batch.use not in ("forwarded", "trained"):
        return None
    if _IDS not in batch.notes:
        loader = batch.source.loader
        if batch.indices and len(batch.indices) == batch.size and loading.names_its_samples(loader):
            batch.notes[_IDS] = _distinct(loaders.indices_behind_subsets(loader.dataset, batch)), True
        else:
            batch.notes[_IDS] = _slots(batch.size, batch), False
    ids, by_index = batch.notes[_IDS]
    return InHand(batch, ids, batch, by_index)


def _slots(size: int, batch: Batch | None) -> list[int]:
    """Places in the global batch, taken to be dealt in consecutive chunks."""
    micro_batch, place, sizes = position().micro_batch, replicas.place(), _inputs().sizes
    if len(sizes) <= _MOST_SIZES:
        sizes.add(size)
    if place is None:
        first = mix(_content(batch), micro_batch) >> 1
    elif len(sizes) > _MOST_SIZES:
        first = (micro_batch * place[1] + place[0]) << 32
    else:
        first = (micro_batch * place[1] + place[0]) * size
    return list(range(first, first + size))


def _content(batch: Batch | None) -> int:
    tensors = [tensor for held in (batch.tensors if batch else ()) if (tensor := held()) is not None]
    if tensors:
        return _digest(tensors)
    inputs = _inputs()
    if inputs.content is None:
        inputs.content = _digest(inputs.rows)
    return inputs.content


def _digest(tensors: list[Tensor]) -> int:
    return mix(*(replicas.digest(tensor) for tensor in tensors if is_readable(tensor)))


def _distinct(ids: list[int]) -> list[int]:
    """A sampler's padding can put one sample into a batch twice."""
    if len(set(ids)) == len(ids):
        return ids
    seen: collections.Counter[int] = collections.Counter()
    unique = []
    for sample in ids:
        unique.append(mix(sample, seen[sample]) if seen[sample] else sample)
        seen[sample] += 1
    return unique


def _forward(forward: steps.Forward) -> None:
    inputs, rows = _inputs(), rows_of([tensor for _, tensor in forward.inputs])
    if rows and forward.with_gradients and inputs.window != position().backwards:
        inputs.window, inputs.size, inputs.content = position().backwards, len(rows[0]), None
        inputs.from_a_loader = feed().current() is not None
        inputs.rows = [row.detach() for row in rows] if replicas.place() is None else []


def install() -> None:
    steps.forward_begins.connect(_forward)
