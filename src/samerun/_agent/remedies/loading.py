"""What a loader is for, and whether its indices say which samples they are."""

from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent import frameworks
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches, loaders, models
from samerun._agent.loop.batches import Batch, Pass
from samerun._agent.loop.signals import position
from samerun._agent.remedies import replicas

# Each gives an index at most once in a pass. By name, so that nothing is imported for it.
_ONCE_EACH = frozenset(
    {"BatchSampler", "DistributedSampler", "RandomSampler", "SequentialSampler", "SubsetRandomSampler"}
    | set(frameworks.every(lambda one: one.samplers_without_repeats))
)

# Loader -> whether it trains.
_trains = WeakIdKeyDictionary()
_looks_like_evaluation = WeakIdKeyDictionary()
_epoch_was_set = WeakIdKeyDictionary()


def names_its_samples(loader: Any) -> bool:
    """Not where an index may come twice in a pass, or where each rank may have a data set of its own."""
    samplers = list(loaders.samplers_of(loader))
    if isinstance(loader.dataset, IterableDataset) or not all(type(s).__name__ in _ONCE_EACH for s in samplers):
        return False
    if any(getattr(sampler, "replacement", False) for sampler in samplers):
        return False
    shares = (getattr(sampler, name, 1) for sampler in samplers for name in ("num_replicas", "num_processes"))
    return replicas.width() == 1 or max(shares) > 1


def is_never_advanced(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) and sampler not in _epoch_was_set and not sampler.epoch


def evaluates(loader: Any) -> bool:
    """Known from its earlier batches, and guessed before the first."""
    return not _trains[loader] if loader in _trains else bool(_looks_like_evaluation.get(loader))


def _begin(source: Pass) -> None:
    samplers = loaders.samplers_of(source.loader)
    shuffles = any(getattr(s, "shuffle", None) is True or "Random" in type(s).__name__ for s in samplers)
    known = models.known_models()
    resting = bool(known) and not any(module.training for model in known for module in model.root.modules())
    _looks_like_evaluation[source.loader] = not torch.is_grad_enabled() or (resting and not shuffles)


def _trained(batch: Batch) -> None:
    if batch.source is not None:
        _trains[batch.source.loader] = True


def _ended(source: Pass) -> None:
    # A loader that shuffles may be read for statistics first, and train afterwards.
    if source.evaluates and _looks_like_evaluation.get(source.loader) is False and position().steps:
        _trains.setdefault(source.loader, False)


def _set_epoch(call: Call, sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    _epoch_was_set[sampler] = True
    return call(sampler, *args, **kwargs)


def install() -> None:
    intercept("torch.utils.data:DistributedSampler.set_epoch", Layer.REMEDY, _set_epoch)
    loaders.pass_begun.connect(_begin)
    loaders.pass_ended.connect(_ended)
    batches.trained.connect(_trained)
