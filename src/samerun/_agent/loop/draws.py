"""Follows the script's random draws, in torch, numpy and `random`.

The functions are wrapped one by one. A torch function mode would see them all, but it slows every other
operator and turns off nn.Transformer's fast path, which changes results.
"""

import functools
import math
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from samerun._agent.emulation import gpu
from samerun._agent.hooks.imports import when_imported
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import generators
from samerun._agent.loop.signals import position, thread
from samerun._agent.user_code import is_standard_library
from samerun._tensors import random_operators
from samerun._tensors.random_operators import Kind


@dataclass
class Draw:
    """A call that is about to draw. `run` makes it, and `caller` is the frame that asked."""

    library: Literal["torch", "numpy", "python"]
    name: str
    kind: Kind
    call: Call
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType
    own_generator: Any = None
    # Set by a listener that supplies the numbers itself: what they are a function of.
    keyed_by: int | None = None

    def run(self) -> Any:
        return self.call(*self.args, **self.kwargs)

    def argument(self, place: int, name: str, default: Any = None) -> Any:
        return self.args[place] if place < len(self.args) else self.kwargs.get(name, default)

    @property
    def is_loaders_seed(self) -> bool:
        """Every pass over a loader draws a seed for its workers, even if it has none."""
        return self.caller.f_globals.get("__name__") == "torch.utils.data.dataloader"

    @property
    def generator(self) -> Any:
        if self.library != "torch":
            return self.own_generator
        if own := gpu.generator_for(self.args, self.kwargs):
            return own
        device = self.kwargs.get("device")
        if device is None:
            given = (value.device for value in (*self.args, *self.kwargs.values()) if isinstance(value, Tensor))
            device = next(given, None) or torch.get_default_device()
        return generators.torch_generator(self.kwargs.get("generator"), torch.device(device))


# Each gets the draw and the function that goes on with it, outermost first.
handlers: list[tuple[Layer, Callable[[Draw, Callable[[], Any]], Any]]] = []


_followed_until: float = 0


def handle(layer: Layer, handler: Callable[[Draw, Callable[[], Any]], Any], until: float = math.inf) -> None:
    """After `until` backward passes, the handler only needs permutations and the draws in a loader."""
    global _followed_until
    _followed_until = max(_followed_until, until)
    handlers.append((layer, handler))
    handlers.sort(key=lambda pair: pair[0])


def dropout_rate(draw: Draw) -> float:
    """Zero where the call drops nothing, as in evaluation."""
    if draw.name == "scaled_dot_product_attention":
        return float(draw.argument(4, "dropout_p", 0.0))
    if draw.name in random_operators.PLAIN_DROPOUT:
        return float(draw.argument(1, "p", 0.5)) if draw.argument(2, "training", "alpha" not in draw.name) else 0.0
    place = recurrent_rate_place(draw)
    layers, rate, training = draw.args[place - 1 : place + 2]
    return float(rate) if training and layers > 1 else 0.0


def recurrent_rate_place(draw: Draw) -> int:
    """A packed sequence brings one more argument before the rate."""
    return 5 if isinstance(draw.args[3], bool) else 6


def drawn_shape(draw: Draw, result: Any) -> tuple[int, ...]:
    """The shape of what was drawn: for a permutation, its length."""
    if draw.name in ("shuffle", "sample"):
        return (len(draw.args[0]),) if draw.args else ()
    if isinstance(result, tuple):
        result = result[0]
    if isinstance(result, list):
        return (len(result),)
    return () if getattr(result, "is_nested", False) else tuple(getattr(result, "shape", ()))


def _dispatch(draw: Draw) -> Any:
    if draw.kind == "dropout" and not dropout_rate(draw):
        return draw.run()
    proceed = draw.run
    for _, handler in reversed(handlers):
        proceed = functools.partial(handler, draw, proceed)
    thread.drawing = True
    try:
        return proceed()
    finally:
        thread.drawing = False


_from_standard_library = functools.cache(is_standard_library)


def _handler(library: Any, name: str, kind: Kind, generator: Any = None) -> Call:
    """`generator` is the one behind a module's function; a method's is its first argument."""

    def handler(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or thread.drawing:
            return call(*args, **kwargs)
        if position().backwards >= _followed_until and kind != "permutation" and thread.fetch is None:
            return call(*args, **kwargs)
        caller = sys._getframe(2)
        own = generator if generator is not None or library == "torch" else args[0]
        # Names of temporary files and the like are no part of training.
        if library == "python" and (
            _from_standard_library(caller.f_code.co_filename) or isinstance(own, random.SystemRandom)
        ):
            return call(*args, **kwargs)
        if generator is None and library != "torch":
            call, args = functools.partial(call, own), args[1:]
        return _dispatch(Draw(library, name, kind, call, args, kwargs, caller, own))

    return handler


def _new_generator(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    generators.note_seeding()
    return call(*args, **kwargs)


def _followed_class(base: type) -> Any:
    """numpy's generators are C types, which cannot be patched, so the script gets a subclass."""

    class Meta(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, base) if cls is followed else type.__instancecheck__(cls, instance)

    methods: dict[str, Any] = {
        name: _method(_handler("numpy", name, kind), getattr(base, name))
        for name, kind in random_operators.NUMPY.items()
        if hasattr(base, name)
    }
    methods["__init__"] = _method(_new_generator, base.__init__)  # type: ignore[misc]
    followed = Meta(base.__name__, (base,), {**methods, "__module__": "numpy.random"})
    return followed


def _method(handler: Call, function: Call) -> Call:
    return lambda *args, **kwargs: handler(function, *args, **kwargs)


def _follow_numpy(module: ModuleType) -> None:
    for name in random_operators.NUMPY_FUNCTIONS:
        handler = _handler("numpy", name, random_operators.NUMPY[name], module.mtrand._rand)
        intercept(f"numpy.random:{name}", Layer.RECORDER, handler)
    plain = module.Generator
    for name in ("Generator", "RandomState"):
        followed = _followed_class(getattr(module, name))
        # Copies and unpickled generators are built in `_pickle`.
        for owner in (module, module._pickle):
            setattr(owner, name, followed)

    def default_rng(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        made = call(*args, **kwargs)
        return module.Generator(made.bit_generator) if type(made) is plain else made

    intercept("numpy.random:default_rng", Layer.RECORDER, default_rng)


def install() -> None:
    generators.install()
    for target, (name, kind) in random_operators.WRAPPED.items():
        intercept(target, Layer.RECORDER, _handler("torch", name, kind))
    for name, kind in random_operators.PYTHON.items():
        intercept(f"random:{name}", Layer.RECORDER, _handler("python", name, kind, random._inst))
        intercept(f"random:Random.{name}", Layer.RECORDER, _handler("python", name, kind))
    intercept("random:Random.seed", Layer.RECORDER, _new_generator)
    when_imported("numpy.random", _follow_numpy)
