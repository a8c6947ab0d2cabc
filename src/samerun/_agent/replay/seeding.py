"""Makes what a script draws before it trains, such as its first weights and its split, the same on both sides.

These draws are left to the script's own generators, since it may seed them for each shard of its data. They only get
a seed where it gives none, and the reference's where it gives another.
"""

import collections
import random
import zlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept, original
from samerun._agent.loop import generators
from samerun._agent.loop.draws import Draw
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import stage

_SEED = 20_250_101
_NOTED_AT_A_LINE = 4

_has_ended = False
_at_line: collections.Counter[tuple[Any, int]] = collections.Counter()
_initialisers: dict[tuple[int, int], str] = {}


def end_setup() -> None:
    global _has_ended
    _has_ended = True


def in_setup() -> bool:
    return not (_has_ended or position().backwards)


def arguments_of(draw: Draw) -> str:
    """What sets a draw's distribution, without its size."""
    if draw.name in ("rand", "randn", "randperm", "permutation", "random", "random_sample", "standard_normal"):
        return draw.name
    given = [*enumerate(draw.args), *((key, value) for key, value in draw.kwargs.items() if key != "size")]
    numbers = (
        f"{key}=" * isinstance(key, str) + f"{value:.6g}" for key, value in given if isinstance(value, int | float)
    )
    return f"{draw.name}({', '.join(numbers)})"


def note(draw: Draw) -> None:
    target = draw.args[0] if draw.args and draw.name.endswith("_") else None
    if isinstance(target, Tensor) and type(target) in (Tensor, torch.nn.Parameter) and target.is_cpu:
        _initialisers[target.data_ptr(), target.numel()] = arguments_of(draw)
    line = draw.caller.f_code, draw.caller.f_lasti
    _at_line[line] += 1
    if _at_line[line] <= _NOTED_AT_A_LINE and in_setup():
        stage.report.setup.append(zlib.crc32(draw.name.encode(), generators.state_digest(draw.generator)))


def initialiser_of(tensor: Tensor) -> str | None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
    return _initialisers.get((tensor.data_ptr(), tensor.numel())) if is_plain else None


def _as_the_reference(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is int and in_setup() and thread.fetch is None:
        args = (dict(stage.told.seeds).get(args[0], args[0]), *args[1:])
    return call(*args, **kwargs)


def _default_rng(call: Call, /, seed: Any = None) -> Any:
    return _as_the_reference(call, _SEED if seed is None and in_setup() else seed)


def _seed_numpy(module: ModuleType) -> None:
    module.mtrand._rand.seed(_SEED)


def install() -> None:
    torch.default_generator.manual_seed(_SEED)
    original(random.Random.seed)(random._inst, _SEED)
    when_imported("numpy.random", _seed_numpy)
    for target in ("torch:manual_seed", "torch.random:manual_seed", "numpy.random:seed", "random:seed"):
        intercept(target, Layer.REPLAY, _as_the_reference)
    intercept("numpy.random:default_rng", Layer.REPLAY, _default_rng)
