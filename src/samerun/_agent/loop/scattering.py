"""Follows the copies that `nn.DataParallel` makes: the parts of a batch, and the replicas of a model."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches
from samerun._agent.loop.batches import feed
from samerun._agent.loop.identity import ByIdentity

# False where they are made to run one after another.
runs_in_threads = True
# For each replica: what it is a copy of, and the thread that made it.
_origins: ByIdentity[tuple[nn.Module, int]] = ByIdentity()


def original_of(module: nn.Module) -> nn.Module:
    """A replica has no parameters and lives for one call, so it is known by the module that it copies."""
    origin = _origins.get(module)
    return module if origin is None else origin[0]


def are_replicas(modules: Sequence[nn.Module]) -> bool:
    return len(modules) > 1 and all(module in _origins for module in modules)


def is_in_own_thread(module: nn.Module) -> bool:
    origin = _origins.get(module)
    return origin is not None and origin[1] != threading.get_ident()


def _replicate(call: Call, module: nn.Module, /) -> Any:
    replica = call(module)
    _origins[replica] = module, threading.get_ident()
    return replica


def _scatter(call: Call, cls: Any, gpus: Any, sizes: Any, dim: int, whole: Tensor) -> Any:
    parts, start = call(cls, gpus, sizes, dim, whole), 0
    for part in parts if len(parts) > 1 else ():
        batches.scattered[part] = range(start, start := start + part.size(dim)), [one.size(dim) for one in parts]
    return parts


def _gather(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    for source in feed().passes:
        for batch in source.queue.copy():
            batch.part = None if batch.parts else batch.part
    return call(*args, **kwargs)


def install() -> None:
    intercept("torch.nn:Module._replicate_for_data_parallel", Layer.RECORDER, _replicate)
    intercept("torch.nn.parallel._functions:Scatter.apply", Layer.RECORDER, _scatter)
    intercept("torch.nn.parallel._functions:Gather.apply", Layer.RECORDER, _gather)
