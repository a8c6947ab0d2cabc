"""Restores the reference's global batch by changing the training loader's, as it is built.

That is before the script asks for the loader's length, so the epochs and schedules that it derives follow.
"""

import inspect
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.remedies import notes, replicas
from samerun._core.remedies import Measured


def install(measured: Measured) -> None:
    wanted = measured.batch
    if wanted is None:
        return
    old, new, lengths = wanted.old, wanted.new, wanted.lengths
    signature = inspect.signature(DataLoader.__init__)

    # Frameworks build a loader again elsewhere, so it is known by its sizes and not by its line.
    def build(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs)
        dataset, sampler = given.arguments["dataset"], given.arguments.get("batch_sampler")
        is_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")
        if (None if is_stream else len(dataset)) not in lengths:
            return call(*args, **kwargs)
        size = sampler.batch_size if type(sampler) is BatchSampler else given.arguments.get("batch_size")
        if size != old or not replicas.is_as_measured("global-batch-changed", wanted.world):
            return call(*args, **kwargs)
        if sampler is None:
            given.arguments["batch_size"] = new
        elif type(sampler) is BatchSampler:
            sampler.batch_size = new
        else:
            return call(*args, **kwargs)
        notes.changed("global-batch-changed", f"each process loads batches of {new:,}, in place of {old:,}")
        return call(*given.args, **given.kwargs)

    intercept("torch.utils.data.dataloader:DataLoader.__init__", Layer.REMEDY, build)
