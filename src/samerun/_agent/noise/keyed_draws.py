"""Gives an intercepted draw numbers that depend on the step, the draw and the sample, and on nothing else."""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samerun._agent.loop.draws import Draw, drawn_shape, dropout_rate
from samerun._agent.noise import reseeding
from samerun._tensors import keyed, random_operators, sample_axis


class CannotKey(Exception):
    """This draw has no keyed form."""


def salted(draw: Draw, key: int) -> Any:
    """The draw as it is, from its own generator under another seed."""
    generator = draw.generator
    if not reseeding.is_generator(generator):
        raise CannotKey
    if generator is torch.default_generator and _takes_a_generator(draw):
        # The same numbers. Another thread may draw from the default one while it is borrowed.
        return draw.call(*draw.args, **{**draw.kwargs, "generator": torch.Generator().manual_seed(key)})
    with reseeding.borrowed([generator]):
        reseeding.reseed(generator, key)
        return draw.run()


def _takes_a_generator(draw: Draw) -> bool:
    is_given_by_place = any(value is None or isinstance(value, torch.Generator) for value in draw.args)
    is_too_old = draw.name in random_operators.SHAPED_LIKE and torch.__version__ < "2.10"
    return draw.kind != "dropout" and not (is_given_by_place or is_too_old)


def keyed_dropout(draw: Draw, key: int, samples: Sequence[int], hint: int | None = None) -> Tensor:
    given, rate = draw.argument(0, "query" if "attention" in draw.name else "input"), dropout_rate(draw)
    axis = (
        None if not isinstance(given, Tensor) or given.is_nested else sample_axis.guess(given.shape, len(samples), hint)
    )
    if axis is None:
        raise CannotKey
    ids = torch.tensor(samples, device="cpu")
    if draw.name == "dropout":
        return keyed.dropout(given, rate, key, ids, axis=axis, inplace=draw.argument(3, "inplace", False))
    if draw.name == "scaled_dot_product_attention" and len(given) % len(samples) == 0:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        arguments = {**dict(zip(names, draw.args, strict=False)), **draw.kwargs}
        query, key_, value = (arguments.pop(name) for name in names[:3])
        return keyed.attention(query, key_, value, key, ids, **arguments)
    if draw.name in ("dropout1d", "dropout2d", "dropout3d") and axis == 0 and given.dim() > 2:
        channels = given.new_ones(*given.shape[:2], *[1] * (given.dim() - 2))
        return torch.mul(given, keyed.dropout(channels, rate, key, ids))
    raise CannotKey


# Makes numbers of the result's shape with `keyed.uniform`, `normal` or `integers`, and any further arguments.
Source = Callable[..., Tensor]


def keyed_numbers(draw: Draw, result: Any, key: int, samples: Sequence[int], hint: int | None = None) -> Any:
    """In place of `result`, which the draw itself gave, and which shows the shape, type and device."""
    axis = sample_axis.guess(drawn_shape(draw, result), len(samples), hint)
    if axis is None:
        raise CannotKey
    if draw.library != "torch":
        return _rows_on_host(draw, result, key, samples, axis)
    ids = torch.tensor(samples, device="cpu")

    def source(make: Source, shape: Sequence[int], *bounds: int) -> Tensor:
        return make(key, ids, shape, *bounds, axis=axis, device=result.device)

    return _from(source, draw, result)


def shared_numbers(draw: Draw, key: int, *, flat: bool = False) -> Any:
    """The same on every rank. With `flat`, one number fills the whole result, whatever its layout."""
    if draw.library != "torch":
        result = _on_host(draw, key)
        if flat and getattr(result, "size", 0) > 1:
            result[...] = result.flat[0]
        return result
    result = draw.run()
    only = torch.zeros(1, dtype=torch.int64, device="cpu")

    def source(make: Source, shape: Sequence[int], *bounds: int) -> Tensor:
        values = make(key, only, (1, 1) if flat or not shape else (1, *shape), *bounds, device=result.device)
        return values.reshape(()).expand(tuple(shape)) if flat or not shape else values[0]

    if draw.name == "randperm":
        return result.copy_(source(keyed.uniform, result.shape).argsort(stable=True))
    return _from(source, draw, result)


def _from(source: Source, draw: Draw, result: Tensor) -> Tensor:
    if result.is_complex() or not result.numel():
        raise CannotKey
    values = _values(source, draw, result)
    with torch.no_grad():
        return result.copy_(values)


def _values(source: Source, draw: Draw, result: Tensor) -> Tensor:
    name, shape, given = draw.name, result.shape, draw.argument
    if name in ("randn", "randn_like"):
        return source(keyed.normal, shape)
    if name in ("normal", "normal_"):
        first = int(name == "normal_")
        return torch.add(source(keyed.normal, shape) * given(first + 1, "std", 1.0), given(first, "mean", 0.0))
    if name in ("randint", "randint_like", "random_"):
        return source(keyed.integers, shape, *_bounds(draw))
    if name == "multinomial":
        return _multinomial(source, draw, shape)
    if name not in ("rand", "rand_like", "uniform_", "bernoulli", "bernoulli_", "exponential_"):
        raise CannotKey
    uniform = source(keyed.uniform, shape)
    if name == "uniform_":
        low, high = given(1, "from", 0.0), given(2, "to", 1.0)
        return uniform * (high - low) + low  # type: ignore[no-any-return]
    if name == "exponential_":
        return -uniform.log() / given(1, "lambd", 1.0)  # type: ignore[no-any-return]
    if name.startswith("bernoulli"):
        return uniform < given(1, "p", 0.5 if name.endswith("_") else given(0, "input"))  # type: ignore[no-any-return]
    return uniform


def _bounds(draw: Draw) -> tuple[int, int]:
    arguments = draw.args if draw.name == "randint" else draw.args[1:]
    numbers = [int(value) for value in arguments if not isinstance(value, Sequence) and value is not None]
    high = draw.kwargs.get("high", draw.kwargs.get("to"))
    if high is None and not numbers:
        raise CannotKey
    high = numbers.pop() if high is None else high
    return int(draw.kwargs.get("low", numbers[0] if numbers else 0)), int(high)


def _multinomial(source: Source, draw: Draw, shape: Sequence[int]) -> Tensor:
    weights = draw.argument(0, "input").detach().float()
    if draw.argument(2, "replacement", False) or shape[-1] == 1:
        totals = weights.cumsum(-1)
        targets = source(keyed.uniform, shape) * totals[..., -1:]
        return torch.searchsorted(totals, targets.contiguous()).clamp(max=weights.shape[-1] - 1)
    if weights.dim() == 1:
        raise CannotKey
    return (weights / -source(keyed.uniform, weights.shape).log()).topk(shape[-1]).indices  # type: ignore[no-any-return]


def _on_host(draw: Draw, key: int) -> Any:
    generator: Any = random.Random(key)
    if draw.library == "numpy":
        module = sys.modules["numpy.random"]
        modern = hasattr(draw.own_generator, "bit_generator")
        generator = (module.Generator if modern else module.RandomState)(module.PCG64(key))
    return getattr(generator, draw.name)(*draw.args, **draw.kwargs)


def _rows_on_host(draw: Draw, result: Any, key: int, samples: Sequence[int], axis: int) -> Any:
    """These generators fill an array in order, so its first rows do not depend on how many follow."""
    given = [value for value in (*draw.args, *draw.kwargs.values()) if not isinstance(value, type)]
    arrays = [value for value in given if getattr(value, "ndim", 0)]
    if axis or (arrays and draw.name != "choice"):
        raise CannotKey
    each = len(result) // len(samples)
    for row, sample in enumerate(samples):
        result[row * each : (row + 1) * each] = _on_host(draw, keyed.mix(key, sample))[:each]
    return result
