"""Seeds any generator of torch, numpy or Python for a while, and finds those that an object holds."""

import collections
import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from samerun._agent.hooks.intercept import original

_DEEPEST = 8
_MOST_OBJECTS = 20_000
# A longer container holds the samples themselves.
_LONGEST = 64
GLOBAL = (torch.default_generator, random._inst, np.random.mtrand._rand)
_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def is_generator(value: Any) -> bool:
    return isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)


def reseed(generator: Any, key: int) -> None:
    """Goes round the functions that a script seeds with, so that the recorder does not take this for the script's."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, random.Random):
        super(random.Random, generator).seed(key)
        generator.gauss_next = None  # type: ignore[attr-defined]
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif isinstance(generator._bit_generator, np.random.MT19937):
        generator.seed([key >> 32, key & 0xFFFFFFFF])
    else:
        generator._bit_generator.state = type(generator._bit_generator)(key).state


def next_number(generator: Any) -> int:
    """Moves it on by one draw that no handler sees."""
    if isinstance(generator, torch.Generator):
        empty = torch.empty((), dtype=torch.int64, device=generator.device)
        return int(original(torch.Tensor.random_)(empty, generator=generator))
    if isinstance(generator, random.Random):
        return generator.getrandbits(63)
    first, second = (getattr(generator, "bit_generator", None) or generator._bit_generator).random_raw(2)
    # A Mersenne Twister gives 32 bits at a time.
    return (int(first) << 31 ^ int(second)) % 2**63


@contextlib.contextmanager
def borrowed(generators: Sequence[Any]) -> Iterator[None]:
    """Put them back as they were, so that what ranks share from them stays in step."""
    with contextlib.ExitStack() as stack:
        for generator in generators:
            if isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
            elif hasattr(generator, "bit_generator"):
                stack.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
            elif isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
            elif is_generator(generator):
                stack.callback(generator.set_state, generator.get_state(legacy=False))
        yield


def reachable_from(*roots: Any) -> list[Any]:
    """The global generators, and then those in attributes, containers, closures and modules, in a fixed order."""
    found = list(GLOBAL)
    seen = {id(value): value for value in found}
    pending = collections.deque((root, 0) for root in roots)
    while pending and len(seen) < _MOST_OBJECTS:
        value, depth = pending.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            if is_generator(value):
                found.append(value)
            elif depth < _DEEPEST:
                pending.extend((part, depth + 1) for part in _parts(value))
    return found


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return [] if len(value) > _LONGEST else list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, ModuleType | type):
        return [part for part in list(vars(value).values()) if issubclass(type(part), _KINDS)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, FunctionType):
        enclosed: list[Any] = []
        with contextlib.suppress(ValueError):
            enclosed += inspect.getclosurevars(value).nonlocals.values()
        return [*enclosed, value.__defaults__, sys.modules.get(value.__module__)]
    attributes = getattr(value, "__dict__", None)
    if isinstance(value, torch.Tensor) or not isinstance(attributes, dict):
        return []
    return [*attributes.values(), type(value), sys.modules.get(type(value).__module__)]
