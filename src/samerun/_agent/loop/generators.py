"""The random generators of torch, numpy and Python: which one a draw uses, and where in its stream it is."""

import collections
import copy
import itertools
import random
import sys
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from samerun._agent import frameworks
from samerun._agent.frameworks import xla
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.signals import thread
from samerun._agent.user_code import Stack, user_stack
from samerun._tensors import fingerprints

_XLA = xla.DEVICE
_RESEEDING = frameworks.every(lambda one: one.reseeding_functions)
_MOST_SEEDS = 16
_MOST_STATES = 64


@dataclass
class Stream:
    """What is known of a default generator since the script last seeded it."""

    seeded_at: Stack = ()
    seed: int | None = None
    drawn: int = 0


_streams: dict[Any, Stream | None] = {}
_first_seeded_at: dict[int | None, Stack] = {}


def torch_generator(explicit: Any, device: torch.device) -> Any:
    if explicit is not None:
        return explicit
    if device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    if device.type == _XLA:
        return _XLA
    # Other accelerators, such as XPU, list theirs as CUDA does.
    backend: Any = None if device.type == "cuda" else getattr(torch, device.type, None)
    if own := getattr(backend, "default_generators", None):
        return own[backend.current_device() if device.index is None else device.index]
    return torch.default_generator


def state_digest(generator: Any) -> int:
    """Equal where two generators are about to give the same numbers. Runs nothing on a device."""
    if isinstance(generator, torch.Generator):
        return fingerprints.of_generator(generator)
    if isinstance(generator, random.Random):
        return hash(generator.getstate()[1]) & 0xFFFFFFFF
    if generator is _XLA:
        return zlib.crc32(str(xla.generator_state()).encode())
    bits = getattr(generator, "bit_generator", None) or generator._bit_generator
    inner = bits.state["state"]
    return zlib.crc32(b"".join(v.tobytes() if hasattr(v, "tobytes") else str(v).encode() for v in inner.values()))


def stream_of(generator: Any, explicit: bool) -> Stream | None:
    """None for a generator that the script made itself, or never seeded."""
    if generator is torch.default_generator:
        return _streams.get("cpu")
    if isinstance(generator, torch.Generator):
        return None if explicit else _streams.get("mps" if generator.device.type == "mps" else "cuda")
    if generator is _XLA:
        return _streams.get(_XLA)
    if generator is random._inst:
        return _streams.get("python")
    legacy = sys.modules.get("numpy.random.mtrand")
    return _streams.get("numpy") if legacy is not None and generator is legacy._rand else None


def note_seeding() -> None:
    """A generator that is seeded for each sample gives draws that are keyed by sample."""
    if thread.fetch is not None:
        thread.fetch.notes["seeded"] = True


def _is_reset() -> bool:
    """A framework may set the script's seed again. The line that chose the seed is the one to show."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 16)
    return any(frame.f_code.co_name in _RESEEDING for frame, _ in callers)


def _seeding(*kinds: str) -> Callable[..., Any]:
    def handler(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        seed = next(iter((*args, *kwargs.values())), None)
        if not thread.drawing:
            note_seeding()
            number, stack = seed if isinstance(seed, int) else None, user_stack()
            if thread.fetch is None and len(_first_seeded_at) < _MOST_SEEDS:
                _first_seeded_at.setdefault(number, stack)
            for kind in kinds:
                _streams[kind] = Stream(_first_seeded_at.get(number, stack) if _is_reset() else stack, number)
        return call(*args, **kwargs)

    return handler


def _follow_state(kind: str, getter: str, setter: str) -> None:
    """A state that is put back, as by `fork_rng`, brings back its stream. Any other is of an unknown one."""
    saved: collections.deque[tuple[Any, Stream | None]] = collections.deque(maxlen=_MOST_STATES)

    def get(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        state = call(*args, **kwargs)
        if not is_dynamo_compiling():
            saved.append((state, copy.copy(_streams.get(kind))))
        return state

    def put(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            state = next(iter((*args, *kwargs.values())), None)
            _streams[kind] = next((copy.copy(stream) for known, stream in reversed(saved) if known is state), None)
        return call(*args, **kwargs)

    intercept(getter, Layer.RECORDER, get)
    intercept(setter, Layer.RECORDER, put)


def install() -> None:
    _follow_state("cpu", "torch.random:get_rng_state", "torch.random:set_rng_state")
    _follow_state("cuda", "torch.cuda.random:get_rng_state", "torch.cuda.random:set_rng_state")
    _follow_state("numpy", "numpy.random:get_state", "numpy.random:set_state")
    _follow_state("python", "random:getstate", "random:setstate")
    # Importing the compiler puts a wrapper of its own under the first name.
    for target in ("torch:manual_seed", "torch.random:manual_seed"):
        intercept(target, Layer.RECORDER, _seeding("cpu", "cuda", "mps"))
    intercept("torch.cuda.random:manual_seed", Layer.RECORDER, _seeding("cuda"))
    intercept("torch.cuda.random:manual_seed_all", Layer.RECORDER, _seeding("cuda"))
    intercept(xla.SEEDING_THE_DEVICE, Layer.RECORDER, _seeding(_XLA))
    intercept("numpy.random:seed", Layer.RECORDER, _seeding("numpy"))
    intercept("random:seed", Layer.RECORDER, _seeding("python"))
