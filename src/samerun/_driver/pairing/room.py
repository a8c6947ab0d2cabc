"""How much disk the replay needs."""

import math
from dataclasses import dataclass

from samerun._core.replay import FOLDED, LARGEST_UNFOLDED
from samerun._driver.records.run import Run

# In bytes of float32. A larger model's tensors are folded.
LARGEST_COPIED = 2**26
# What the unbroken stretch at the start may take.
_MOST_DISK = 2**30
_MOST_COPIES = 3
_ALWAYS_ALLOWED = 2**22


@dataclass(frozen=True)
class Room:
    free: int
    is_folded: bool
    # Bytes by tensor, in float32.
    sizes: dict[str, int]
    trained: frozenset[str]

    def _stored(self, name: str) -> int:
        return 8 * FOLDED if self.is_folded and self.sizes[name] > 4 * LARGEST_UNFOLDED else self.sizes[name]

    def needed(self, turns: int) -> int:
        """All weights once, and in each turn the gradients and weights that are trained."""
        return sum(map(self._stored, self.sizes)) + 2 * turns * sum(map(self._stored, self.trained))

    @property
    def cheap_turns(self) -> int:
        copies = _MOST_COPIES * sum(self.sizes[name] for name in self.trained)
        allowed = min(max(copies - self.needed(0), _ALWAYS_ALLOWED), _MOST_DISK) if self.is_folded else _MOST_DISK
        return allowed // max(self.needed(1) - self.needed(0), 1)

    def holds_copies(self, once: int, each_turn: int, turns: int) -> bool:
        """Of tensors with so many values in all, besides their folds."""
        return 4 * once + self.needed(turns) <= self.free / 2 and 4 * each_turn * turns <= min(
            _MOST_DISK, self.free / 4
        )


def room_for(reference: Run, free: int, may_fold: bool) -> Room:
    stream = reference.first
    held = {name for optimizer in stream.optimizers.values() for name in optimizer.holds}
    sizes = {name: 4 * math.prod(weight.shape) for name, weight in stream.weights.items() if not weight.tied_to}
    trained = frozenset(name for name in sizes if name in held and not stream.weights[name].frozen)
    return Room(free, may_fold and sum(sizes.values()) > LARGEST_COPIED, sizes, trained)
