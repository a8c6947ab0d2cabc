"""Give a script with a fixed seed another one.

Every seed of a global generator is moved by one offset, which depends on the trial alone. Ranks that shared
a seed still do, `seed + rank` stays `seed + rank`, and so a fault in the seeding is kept, not cured.

A generator that the script makes for itself is left alone, since that is how data sets and splits are pinned.
The exception is one that is handed to a shuffling sampler, because the data order is part of the training noise.
"""

import collections
import hashlib
import operator
from typing import Any

from samerun._agent import frameworks
from samerun._agent.hooks.intercept import Call, Layer, intercept, together

_LOW_BITS = 0xFFFFFFFF
# Each with the name of its first parameter.
_SEEDING = {
    "random:seed": "a",
    "numpy.random:seed": "seed",
    "torch:manual_seed": "seed",
    "torch.random:manual_seed": "seed",  # Dynamo wraps the name above, and the two then differ.
    "torch.cuda:manual_seed": "seed",
    "torch.cuda:manual_seed_all": "seed",
    **dict.fromkeys(frameworks.every(lambda one: one.seeding), "seed"),
}
_SHUFFLING = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


def install(seed: int) -> None:
    trial = _Trial(seed)
    with together():
        for target, parameter in _SEEDING.items():
            intercept(target, Layer.REMEDY, trial.seeding(parameter))
        intercept("torch.utils.data:DistributedSampler.__init__", Layer.REMEDY, trial.distributed_sampler)
        for sampler in _SHUFFLING:
            intercept(f"torch.utils.data:{sampler}.__init__", Layer.REMEDY, trial.shuffling_sampler)


class _Trial:
    def __init__(self, seed: int) -> None:
        # Far from the small numbers that scripts use, so that a moved seed is not mistaken for one of theirs.
        self._offset = 2**28 + _hash(str(seed).encode()) % 2**30
        self._recent: collections.deque[int] = collections.deque(maxlen=16)
        self._generators: dict[int, Any] = {}

    def move(self, seed: Any) -> Any:
        if isinstance(seed, str | bytes):
            return f"{seed!r} {self._offset}"
        if isinstance(seed, list | tuple):
            return [self.move(part) for part in seed]
        try:
            number = int(seed) if isinstance(seed, float) and seed.is_integer() else operator.index(seed)
        except TypeError:
            return seed
        # One seeding function calls the next, and scripts pass `initial_seed()` back in.
        if number in self._recent:
            return number
        # Only the low bits move: numpy takes no more, and torch's CPU generator ignores the rest.
        moved = (number & ~_LOW_BITS) | ((number + self._offset) & _LOW_BITS)
        if moved not in self._recent:
            self._recent.append(moved)
        return moved

    def seeding(self, parameter: str) -> Call:
        def handler(call: Call, *args: Any, **kwargs: Any) -> Any:
            if args:
                return call(self.move(args[0]), *args[1:], **kwargs)
            return call(**{name: self.move(value) if name == parameter else value for name, value in kwargs.items()})

        return handler

    def distributed_sampler(self, call: Call, sampler: Any, *args: Any, **kwargs: Any) -> None:
        call(sampler, *args, **kwargs)
        sampler.seed = self.move(sampler.seed)

    def shuffling_sampler(self, call: Call, sampler: Any, *args: Any, **kwargs: Any) -> None:
        call(sampler, *args, **kwargs)
        generator = sampler.generator
        # Once only, or a loader that is rebuilt in each epoch would repeat its order.
        if generator is not None and id(generator) not in self._generators:
            self._generators[id(generator)] = generator
            # By its state, so that ranks which agreed still do, and those which did not still do not.
            state = bytes(generator.get_state().tolist())
            generator.manual_seed(_hash(state + str(self._offset).encode()))


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:4], "little")
