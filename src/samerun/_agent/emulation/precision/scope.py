"""Tell the model's arithmetic from that of the data pipeline and the optimizer."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from samerun._agent.hooks.intercept import Call, Layer, intercept


class _Where(threading.local):
    model = False
    optimizer = False


inside = _Where()


def install() -> None:
    # Every optimizer class has its `step` passed through this function.
    intercept("torch.optim.optimizer:Optimizer.profile_hook_step", Layer.PRECISION, _mark_step)
    # Evaluation would take fused kernels that hide their products.
    torch.backends.mha.set_fastpath_enabled(False)


@contextlib.contextmanager
def being(place: str, value: bool) -> Iterator[None]:
    before = getattr(inside, place)
    setattr(inside, place, value)
    try:
        yield
    finally:
        setattr(inside, place, before)


def starts_model(module: torch.nn.Module) -> bool:
    """A module without parameters, called by itself, is a transform of the data or a loss."""
    return not inside.model and not exempt() and next(module.parameters(), None) is not None


def exempt() -> bool:
    return inside.optimizer or torch.utils.data.get_worker_info() is not None


def _mark_step(call: Call, step: Call) -> Any:
    @functools.wraps(step)
    def marked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with being("optimizer", True):
            return step(optimizer, *map(_unmark, args), **{name: _unmark(value) for name, value in kwargs.items()})

    return call(marked)


def _unmark(argument: Any) -> Any:
    """A closure runs the forward and backward passes from within the step."""
    if not callable(argument) or isinstance(argument, torch.nn.Module):
        return argument
    return functools.partial(_outside_optimizer, argument)


def _outside_optimizer(closure: Call, *args: Any, **kwargs: Any) -> Any:
    with being("optimizer", False):
        return closure(*args, **kwargs)
