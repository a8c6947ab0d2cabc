"""Starts replicas from the first one's weights.

Tensors that differ may be shards, or members of an ensemble. So only those are sent that are known to be replicas:
DDP wraps them, the reference has them in the same shape, or their gradients are equal on all ranks.
"""

from collections.abc import Collection, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.hooks.intercept import original
from samerun._agent.loop import models, steps
from samerun._agent.loop.batches import feed
from samerun._agent.loop.models import Model
from samerun._agent.remedies import loading, notes, progress, replicas
from samerun._core.remedies import Measured
from samerun._tensors import exchange

_CODE = "unsynced-init"

_known_replicas: set[int] = set()
# A model's root or an optimizer -> what has been done for it.
_done = WeakIdKeyDictionary()


def _is_new(occasion: str, subject: nn.Module | Optimizer) -> bool:
    done = _done.setdefault(subject, set())
    is_new = occasion not in done and exchange.is_grouped()
    done.add(occasion)
    return is_new


def _equalise(topic: str, model: Model, tensors: Mapping[int, Tensor], when: str = "before training") -> None:
    compared = exchange.compare(
        f"{topic}/{model.key}", {tag: replicas.digest(t) for tag, t in tensors.items()}, replicas.ranks()
    )
    if compared is None:
        notes.could_not(_CODE, f"not all ranks came to {model.name}'s first step, so their weights were not compared")
    elif unequal := compared[1]:
        for tag in unequal:
            values = tensors[tag].detach().contiguous()
            original(dist.broadcast)(values, replicas.ranks()[0], replicas.group())
            # Through `data`, since a graph that is waiting for backward may hold the tensor.
            tensors[tag].data.copy_(values)
        notes.changed(_CODE, f"{len(unequal)} tensors of {model.name} are sent from the first rank {when}")


def _among(model: Model, tags: Collection[int]) -> dict[int, Tensor]:
    return {tag: tensor for tag, tensor in replicas.whole_tensors(model).items() if tag in tags}


def _wrapper_called(wrapper: nn.Module) -> None:
    if not isinstance(wrapper, nn.parallel.DistributedDataParallel) or not torch.is_grad_enabled():
        return
    model = models.model_of(wrapper)
    if model is not None and _is_new("wrapped", model.root):
        wrapped = {id(p) for name, p in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore}
        _equalise("wrapped", model, {tag: t for tag, t in replicas.whole_tensors(model).items() if id(t) in wrapped})


def _forward(forward: steps.Forward) -> None:
    if not _known_replicas or "known" in _done.get(forward.model.root, ()):
        return
    # A teacher runs without gradients, but so does an evaluation that only one rank makes.
    batch = feed().current()
    in_training = batch is not None and batch.source is not None and not loading.evaluates(batch.source.loader)
    if forward.with_gradients or in_training:
        _equalise_known(forward.model)


def _equalise_known(model: Model) -> None:
    if _is_new("known", model.root) and (tensors := _among(model, _known_replicas)):
        _equalise("known", model, tensors)


def _gradients_ready(optimizer: Optimizer) -> None:
    if not _is_new("stepped", optimizer):
        return
    for model in sorted(models.models_holding(steps.parameters_of(optimizer)), key=lambda model: model.key):
        _equalise_known(model)
        if not _is_new("reduced", model.root):
            continue
        tensors = replicas.whole_tensors(model)
        gradients = {tag: t.grad for tag, t in tensors.items() if t.is_leaf and t.grad is not None}
        digests = {tag: replicas.digest(grad) for tag, grad in gradients.items() if grad.is_sparse or grad.any()}
        compared = exchange.compare(f"gradients/{model.key}", digests, replicas.ranks())
        if compared is not None and compared[0]:
            when = f"at step {progress.step() + 1}, when equal gradients showed that they are replicas"
            _equalise("reduced", model, {tag: tensors[tag] for tag in compared[0]}, when)


def install(measured: Measured) -> None:
    _known_replicas.update(measured.replicas)
    steps.wrapper_called.connect(_wrapper_called)
    steps.forward_begins.connect(_forward)
    steps.gradients_ready.connect(_gradients_ready)
