"""Judge two ranks' summaries. Every rule wants more evidence than chance or a correct look-alike can give."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from samerun.guard.faults import Fault

Summary = dict[str, Any]

# Equal replicas give equal fingerprints. This leaves room for ranks that sum in another order.
_WEIGHT_TOLERANCE = 1e-5


class Comparison:
    """The evidence so far on one pair of ranks."""

    def __init__(self, ranks: tuple[int, int], known_replicas: bool) -> None:
        self._ranks = f"ranks {min(ranks)} and {max(ranks)}"
        self._known_replicas = known_replicas
        self._steps: list[tuple[Summary, Summary]] = []
        self._started_equal: set[str] | None = None
        self.is_model_parallel = False

    def add(self, own: Summary, peer: Summary) -> list[Fault]:
        new = [pair for pair in zip(own["steps"], peer["steps"], strict=False) if pair[0]["rows"] and pair[1]["rows"]]
        self._steps += new
        if self._started_equal is None and not self._known_replicas:
            # Pipeline stages hold other layers. Tensor-parallel ranks hold other weights for the same samples.
            same_samples = any(ours["rows"] == theirs["rows"] for ours, theirs in new)
            self.is_model_parallel = own["weights"].keys() != peer["weights"].keys() or (
                same_samples and bool(_differing(own["weights"], peer["weights"]))
            )
        weights = list(self._weights(own, peer))
        if self.is_model_parallel:
            return []
        return [*weights, *self._rates(own, peer), *([*self._noise(), *self._samples()] if new else [])]

    def _weights(self, own: Summary, peer: Summary) -> Iterator[Fault]:
        differing = _differing(own["weights"], peer["weights"])
        if self._started_equal is None:
            # Between the guard's start and the first step, a broadcast may join weights, or a forward pass part them.
            at_start = set(_differing(own["start"], peer["start"]))
            unsynced = [name for name in differing if name in at_start]
            self._started_equal = own["weights"].keys() - unsynced
            if unsynced:
                yield Fault("unsynced-init", f"{self._ranks} start with different weights in {_some(unsynced)}")
        if drifted := [name for name in differing if name in self._started_equal]:
            yield Fault("replica-drift", f"by step {own['step']}, {self._ranks} have drifted apart in {_some(drifted)}")

    def _rates(self, own: Summary, peer: Summary) -> Iterator[Fault]:
        for ours, theirs in zip(own["rates"], peer["rates"], strict=False):
            if abs(ours - theirs) > 1e-6 * abs(ours):
                rates = " and ".join(f"{rate:g}" for rate in sorted([ours, theirs]))
                yield Fault("schedule-pace", f"at step {own['step']}, {self._ranks} use learning rates of {rates}")
                return

    def _noise(self) -> Iterator[Fault]:
        states: defaultdict[str, set[str]] = defaultdict(set)
        shared = {}
        for ours, theirs in self._steps:
            for site, state in ours["noise"].items():
                states[site].add(state)
                # Once is enough: ranks that pad to other lengths soon reach other places in the one stream.
                if theirs["noise"].get(site) == state and ours["rows"] != theirs["rows"]:
                    shared[site] = True
        # A draw made once, such as a fixed latent or the data itself, is no training noise.
        if sites := [site for site in shared if len(states[site]) > 1]:
            yield Fault("shared-noise", f"{self._ranks} draw the same noise for different samples: {_some(sites)}")

    def _samples(self) -> Iterator[Fault]:
        batches = {tuple(ours["rows"]) for ours, _ in self._steps}
        # A few distinct rows can match by chance, and a batch that never changes may be a graph or a query set.
        varied = len(batches) > 2 and len({row for batch in batches for row in batch}) >= 16
        if varied and all(ours["rows"] == theirs["rows"] for ours, theirs in self._steps):
            yield Fault(
                "duplicate-samples", f"{self._ranks} trained on the same batches in all {len(self._steps)} steps"
            )
        elif count := self._overlap():
            yield Fault("duplicate-samples", f"{self._ranks} both trained on {count} samples within one pass")

    def _overlap(self) -> int:
        """Rows that both ranks met, each in its own order.

        Replacement, and rows that are equal in the data, also repeat rows within a rank, and about as often.
        """
        pairs = [pair for pair in self._steps if pair[0]["first_pass"] and pair[1]["first_pass"]]
        ours, theirs = ([(row, pair[side]["step"]) for pair in pairs for row in pair[side]["rows"]] for side in (0, 1))
        own_steps, peer_steps = dict(ours), dict(theirs)
        if len(own_steps) < len(ours) or len(peer_steps) < len(theirs):
            return 0
        shared = Counter(step for row, step in ours if peer_steps.get(row, step) != step)
        return shared.total() if shared.total() >= 32 and len(shared) >= 4 else 0


def _differing(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> list[str]:
    return [
        name
        for name, values in ours.items()
        if name in theirs
        and all(map(math.isfinite, values + theirs[name]))
        and math.dist(values, theirs[name]) > _WEIGHT_TOLERANCE * math.hypot(*values)
    ]


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
