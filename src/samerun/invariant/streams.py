"""The run's seed, and the global generators that are set from it."""

import contextlib
import itertools
import random
from collections.abc import Iterator

import numpy as np
import torch

from samerun._core.errors import SamerunError
from samerun._tensors.hashing import mix

_root: int | None = None
_modules = itertools.count(1)


def seed(value: int) -> None:
    """Seed the run. Call it with the same value in every process, before the model is built.

    Python's, NumPy's and PyTorch's generators get the stream for initial weights. Data order, augmentation and
    noise have streams of their own, so that a change to the model moves none of them.
    """
    global _root, _modules
    if not isinstance(value, int | np.integer):
        raise SamerunError(f"the seed must be an integer, not {value!r}")
    _root, _modules = int(value), itertools.count(1)
    key = stream("weights")
    torch.manual_seed(key)
    seed_host(key)


def stream(name: str) -> int:
    """The key of one of the run's independent streams."""
    if _root is None:
        raise SamerunError("call invariant.seed(SEED) first, with the same seed in every process")
    return mix(_root, name)


def next_module() -> int:
    """A number for a new module. Processes that build the same model agree on them."""
    return next(_modules)


def seed_host(key: int) -> None:
    """Seed the host's global generators, and leave the accelerator's alone."""
    # All three are Mersenne Twisters, and two of them would repeat each other if seeded alike.
    random.seed(key)
    np.random.seed(key >> 31 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(key & 0xFFFFFFFF)


@contextlib.contextmanager
def borrowed_host() -> Iterator[None]:
    """Put the host's global generators back as they were."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(pytorch)
