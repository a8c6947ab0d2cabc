"""Follows the parts into which `nn.DataParallel` cuts a batch, which are copies of its rows."""

from typing import Any

from torch import Tensor

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches
from samerun._agent.loop.batches import feed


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
    intercept("torch.nn.parallel._functions:Scatter.apply", Layer.RECORDER, _scatter)
    intercept("torch.nn.parallel._functions:Gather.apply", Layer.RECORDER, _gather)
