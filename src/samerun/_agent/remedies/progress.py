"""The run's seed and its step, from which every key is made. Both go on rightly after a resume."""

import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import generators, loaders, steps
from samerun._agent.loop.signals import PerReplica, position
from samerun._tensors import exchange

# An optimizer that counts no steps, such as SGD, carries this in its first group, and so into checkpoints.
_COUNT = "samerun_steps"


class _Progress:
    def __init__(self) -> None:
        self.counts = WeakIdKeyDictionary()
        self.total = 0
        self.has_optimizer = False
        self.seed: int | None = None
        self.agreed = False
        self.thread = threading.get_ident()


_progress = PerReplica(_Progress)


def step() -> int:
    """The steps of all optimizers, with those before a resume."""
    return _progress().total


def is_training_thread() -> bool:
    """The one that built the optimizer, unlike one that prefetches, or runs a part of a `DataParallel` model."""
    return _progress().thread == threading.get_ident()


def steps_of(optimizer: Optimizer) -> int:
    return int(_progress().counts.get(optimizer, 0))


def seed() -> int:
    """Rank 0's seed for torch, which is the one most likely to be the same at any number of processes."""
    state = _progress()
    if not state.has_optimizer:
        return _own_seed()
    if state.seed is None:
        state.seed = _own_seed()
    if not state.agreed and exchange.is_grouped():
        state.seed, state.agreed = exchange.from_first_rank("seed", state.seed), True
    return state.seed


def _own_seed() -> int:
    return torch.initial_seed() & 0xFFFFFFFF


def _offer_seed(_: object) -> None:
    if not _progress().agreed and exchange.is_grouped() and dist.get_rank() == 0:
        seed()


def _built(optimizer: Optimizer) -> None:
    state = _progress()
    state.has_optimizer, state.thread = True, threading.get_ident()
    # Now, because a loop that seeds each epoch would give a resumed run another seed.
    if state.seed is None and generators.stream_of(torch.default_generator, explicit=False):
        state.seed = _own_seed()


def _own_counts(optimizer: Optimizer) -> Any:
    return (entry["step"] for entry in optimizer.state.values() if isinstance(entry, dict) and "step" in entry)


def _set_count(optimizer: Optimizer, count: int) -> None:
    state = _progress()
    state.total += count - steps_of(optimizer)
    state.counts[optimizer] = count


def _stepped(optimizer: Optimizer) -> None:
    _set_count(optimizer, steps_of(optimizer) + 1)
    if next(_own_counts(optimizer), None) is None:
        optimizer.param_groups[0][_COUNT] = steps_of(optimizer)


def _load(call: Call, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    result = call(optimizer, *args, **kwargs)
    # A state that is loaded in the middle of a run, to reset the momentum, must not bring old keys back.
    if not position().backwards:
        saved = optimizer.param_groups[0].get(_COUNT, 0)
        _set_count(optimizer, max(map(int, _own_counts(optimizer)), default=int(saved)))
    return result


def install() -> None:
    steps.optimizer_built.connect(_built)
    steps.stepped.connect(_stepped)
    steps.forward_begins.connect(_offer_seed)
    loaders.pass_begun.connect(_offer_seed)
    intercept("torch.optim:Optimizer.load_state_dict", Layer.REMEDY, _load)
