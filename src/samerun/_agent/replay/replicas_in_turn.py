"""Runs the replicas of `nn.DataParallel` one after another, each on its own GPU, so that draws have one order."""

from typing import Any

from torch import Tensor, nn

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import scattering, steps

# They were copied before the replay could give their model the lead's weights and modes.
_stale: list[nn.Module] = []


def _apply(call: Call, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None) -> list[Any]:
    if not scattering.are_replicas(modules):
        return call(modules, inputs, kwargs_tup, devices)  # type: ignore[no-any-return]
    turns = zip(modules, inputs, kwargs_tup or [{}] * len(modules), devices or [None] * len(modules), strict=True)
    _stale[:] = modules
    try:
        # PyTorch starts no thread for a single one.
        return [call(*([argument] for argument in turn))[0] for turn in turns]
    finally:
        _stale.clear()


def _refresh(forward: steps.Forward) -> None:
    for replica in (part for root in _stale for part in root.modules()):
        original = scattering.original_of(replica)
        replica.training = original.training
        for name, tensor in (*original._parameters.items(), *original._buffers.items()):
            if tensor is not None and isinstance(copy := getattr(replica, name, None), Tensor):
                copy.data.copy_(tensor.data)
    _stale.clear()


def install() -> None:
    """After every listener that changes a model."""
    scattering.runs_in_threads = False
    intercept("torch.nn.parallel.parallel_apply:parallel_apply", Layer.REPLAY, _apply)
    steps.forward_begins.connect(_refresh)
