"""Which version to try next, in a history that may branch and may have versions that give no answer."""

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

Node = TypeVar("Node")


class Search(Generic[Node]):
    """For the first node with the change. `history` has each node's parents, parents first. Its last has the change."""

    def __init__(self, history: Mapping[Node, Sequence[Node]]) -> None:
        self._bits = {node: 1 << place for place, node in enumerate(history)}
        # Each is a set of nodes, as bits. A node counts among its own ancestors.
        self._ancestors: dict[Node, int] = {}
        for node, parents in history.items():
            self._ancestors[node] = self._bits[node]
            for parent in parents:
                self._ancestors[node] |= self._ancestors.get(parent, 0)
        self.earliest_changed = next(reversed(list(history)))
        self._suspects = self._ancestors[self.earliest_changed]
        self._skipped: set[Node] = set()

    @property
    def suspects(self) -> list[Node]:
        return [node for node, bit in self._bits.items() if bit & self._suspects]

    def next(self) -> Node | None:
        """The farthest from both ends, and from those skipped, whose neighbours are likely to fail as they did."""
        places = {node: (self._ancestors[node] & self._suspects).bit_count() for node in self.suspects}
        taken = {0, len(places), *(place for node, place in places.items() if node in self._skipped)}
        untried = (node for node in places if node != self.earliest_changed and node not in self._skipped)
        return max(untried, key=lambda node: min(abs(places[node] - place) for place in taken), default=None)

    def tell(self, node: Node, is_changed: bool | None) -> None:
        if is_changed is None:
            self._skipped.add(node)
        elif is_changed:
            self.earliest_changed = node
            self._suspects &= self._ancestors[node]
        else:
            self._suspects &= ~self._ancestors[node]
