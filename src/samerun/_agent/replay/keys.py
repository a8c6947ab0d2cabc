"""The keys of the replay's draws."""

import collections
from collections.abc import Hashable, Sequence

import torch

from samerun._agent.loop.steps import in_backward
from samerun._agent.noise.keyed_draws import CannotKey
from samerun._tensors import keyed


class Keys:
    """A key for each draw of a batch, found again when activation checkpointing repeats the draw."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._step = -1
        self._batch: Hashable = None
        self._counts: collections.Counter[str] = collections.Counter()
        self._sites: dict[int, str] = {}
        self._repeats: dict[int, tuple[int, Sequence[int], int]] = {}

    def next(self, step: int, batch: Hashable, site: str, samples: Sequence[int]) -> tuple[int, Sequence[int], int]:
        """The key, the samples, and how often this site has drawn before for this batch."""
        # Checkpointing rewinds the CPU's generator, so a repeat draws the same bookmark.
        bookmark = int(torch.empty((), dtype=torch.int64, device="cpu").random_())
        if in_backward():
            if bookmark not in self._repeats:
                raise CannotKey
            return self._repeats[bookmark]
        if step != self._step:
            self._repeats.clear()
        if (step, batch) != (self._step, self._batch):
            self._step, self._batch = step, batch
            self._counts.clear()
            self._sites.clear()
        # A script rewinds it too, to give two passes over a batch the same masks.
        if self._sites.get(bookmark) == site:
            return self._repeats[bookmark]
        self._sites[bookmark] = site
        earlier = self._counts[site]
        self._counts[site] += 1
        self._repeats[bookmark] = keyed.mix(self._seed, step, site), samples, earlier
        return self._repeats[bookmark]
