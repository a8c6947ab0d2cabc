"""Stands in for a data set during one fetch, and seeds its generators before each sample."""

import collections
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import Subset

from samerun._agent.loop.generators import state_digest
from samerun._agent.noise import reseeding
from samerun._tensors.keyed import mix


class Entangled(Exception):
    """A sample's draws are not its own business, so seeding for it would change what the script means."""


class OutOfStep(Entangled):
    """Equal generators were not drawn from alike. They may part for good, or meet again outside the sample."""


@dataclass
class Seeds:
    """For one pass. Generators that are equal have one key."""

    generators: list[Any]
    keys: list[int]
    used: set[int] = field(default_factory=set)

    def split(self) -> None:
        self.keys = [mix(key, self.keys[:place].count(key)) for place, key in enumerate(self.keys)]


class SeededData:
    def __init__(self, dataset: Any, seeds: Seeds, samples: Sequence[int]) -> None:
        self._dataset, self._seeds, self._samples = dataset, seeds, samples
        self._base = dataset
        while type(self._base) is Subset:
            self._base = self._base.dataset
        self._attributes = getattr(self._base, "__dict__", {})
        self._numbers = {name: value for name, value in self._attributes.items() if isinstance(value, numbers.Number)}
        self.by_sample = True

    def __getitem__(self, index: Any) -> Any:
        return self._made(lambda: self._dataset[index], *self._samples)

    def __getitems__(self, indices: list[Any]) -> Any:
        if getattr(self._base, "__getitems__", None):
            self.by_sample = False
            return self._made(lambda: self._dataset.__getitems__(indices), *self._samples)
        pairs = zip(indices, self._samples, strict=True)
        return [self._made(lambda: self._dataset[index], sample) for index, sample in pairs]  # noqa: B023

    def restore(self) -> None:
        for name, value in self._numbers.items():
            self._attributes[name] = value

    def _made(self, make: Callable[[], Any], *samples: int) -> Any:
        seeds = self._seeds
        for generator, key in zip(seeds.generators, seeds.keys, strict=True):
            reseeding.reseed(generator, mix(key, *samples))
        sharing = collections.Counter(seeds.keys)
        watched = [n for n, key in enumerate(seeds.keys) if n not in seeds.used or sharing[key] > 1]
        before = {place: state_digest(seeds.generators[place]) for place in watched}
        made = make()
        states = collections.defaultdict(set)
        for place in watched:
            now = state_digest(seeds.generators[place])
            if now != before[place]:
                seeds.used.add(place)
            # A global generator is often seeded like another, and then never drawn from.
            if now != before[place] or place >= len(reseeding.GLOBAL):
                states[seeds.keys[place]].add(now)
        if any(len(found) > 1 for found in states.values()):
            raise OutOfStep("generators that were seeded alike are not drawn from in step")
        if seeds.used and any(self._attributes.get(name) is not value for name, value in self._numbers.items()):
            raise Entangled("the data set carries numbers from one sample to the next")
        return made
