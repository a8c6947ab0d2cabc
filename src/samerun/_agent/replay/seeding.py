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
from samerun._tensors.access import has_memory

_SEED = 20_250_101
_NOTED_AT_A_LINE = 4

_has_ended = False
_at_line: collections.Counter[tuple[Any, int]] = collections.Counter()
# On a storage, by offset and size. An address would outlive its memory.
_INITIALISERS = "_samerun_initialisers"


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
    if isinstance(target, Tensor):
        _set_initialiser(target, arguments_of(draw))
    line = draw.caller.f_code, draw.caller.f_lasti
    _at_line[line] += 1
    if _at_line[line] <= _NOTED_AT_A_LINE and in_setup():
        stage.report.setup.append(zlib.crc32(draw.name.encode(), generators.state_digest(draw.generator)))


def initialiser_of(tensor: Tensor) -> str | None:
    known = _initialisers_beside(tensor)
    return known.get((tensor.storage_offset(), tensor.numel())) if known else None


def _set_initialiser(tensor: Tensor, initialiser: str) -> None:
    if (known := _initialisers_beside(tensor)) is not None:
        known[tensor.storage_offset(), tensor.numel()] = initialiser


def _initialisers_beside(tensor: Tensor) -> dict[tuple[Any, int], str] | None:
    if not has_memory(tensor) or tensor.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    return vars(tensor.untyped_storage()).setdefault(_INITIALISERS, {})  # type: ignore[no-any-return]


def _move(call: Call, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A weight that goes to a device is still what its initialiser made."""
    before = {name: (weight.device, initialiser_of(weight)) for name, weight in module.named_parameters()}
    moved = call(module, *args, **kwargs)
    for name, weight in module.named_parameters():
        device, initialiser = before.get(name, (None, None))
        if initialiser and weight.device != device:
            _set_initialiser(weight, initialiser)
    return moved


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
    # It takes effect when the script starts CUDA.
    original(torch.cuda.manual_seed_all)(_SEED)
    original(random.Random.seed)(random._inst, _SEED)
    when_imported("numpy.random", _seed_numpy)
    for target in ("torch:manual_seed", "torch.random:manual_seed", "numpy.random:seed", "random:seed"):
        intercept(target, Layer.REPLAY, _as_the_reference)
    intercept("torch.nn:Module._apply", Layer.REPLAY, _move)
    intercept("numpy.random:default_rng", Layer.REPLAY, _default_rng)
