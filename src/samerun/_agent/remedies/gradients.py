"""Averages gradients that are not reduced, and undoes a constant factor. Both only on a measurement.

Both act within or straight after backward, so clipping and a gradient scaler see the cured gradient.
"""

import collections
import math
import statistics
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samerun._agent.hooks.intercept import Call, Layer, intercept, original
from samerun._agent.loop import models, steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.remedies import notes, progress, replicas
from samerun._core.remedies import Measured, Scale
from samerun._tensors import exchange

_BUCKET_ELEMENTS = 1 << 23
_RATIO_SLACK = 1e-3


def _parameters() -> dict[int, Tensor]:
    found = {tag: t for model in models.known_models() for tag, t in replicas.whole_tensors(model).items()}
    return {tag: found[tag] for tag in sorted(found) if isinstance(found[tag], torch.nn.Parameter)}


class _Averaging:
    def __init__(self, unsynced: list[int], candidates: list[int]) -> None:
        self.tags = set(unsynced)
        # With only the reference's record, it shows at each optimizer's first step which of these are unsynced.
        self.candidates = set(candidates)
        self.compared = WeakIdKeyDictionary()

    def after_backward(self) -> None:
        if self.tags and exchange.is_grouped():
            _average([tensor for tag, tensor in _parameters().items() if tag in self.tags])
            notes.changed("unsynced-gradients", "gradients that were not reduced are averaged after each backward pass")

    def before_step(self, optimizer: Optimizer) -> None:
        if not self.candidates or optimizer in self.compared or not exchange.is_grouped():
            return
        self.compared[optimizer] = True
        held = set(map(id, steps.parameters_of(optimizer)))
        own = {tag: t for tag, t in _parameters().items() if tag in self.candidates and id(t) in held}
        digests = {tag: 0 if t.grad is None else replicas.digest(t.grad) for tag, t in own.items()}
        if compared := exchange.compare("unsynced", digests, replicas.ranks()):
            self.tags.update(compared[1])
            self.after_backward()


def _average(parameters: list[Tensor]) -> None:
    """Averaging what an earlier micro-batch has averaged changes nothing, so accumulation stays right."""
    if not parameters:
        return
    all_reduce, group = original(dist.all_reduce), replicas.group()
    used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=parameters[0].device)
    all_reduce(used, group=group)
    buckets: dict[Any, list[Tensor]] = collections.defaultdict(list)
    filled = 0
    for parameter, users in zip(parameters, used.tolist(), strict=True):
        if users:
            filled += parameter.numel()
            buckets[parameter.dtype, filled // _BUCKET_ELEMENTS].append(parameter)
    for bucket in buckets.values():
        own = [torch.zeros_like(p) if p.grad is None else p.grad.detach().to_dense() for p in bucket]
        flat = torch.cat([gradient.reshape(-1) for gradient in own]).div_(len(replicas.ranks()))
        all_reduce(flat, group=group)
        for parameter, mean in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
            _assign(parameter, mean.view(parameter.shape))


def _assign(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = torch.empty_like(parameter).copy_(gradient)
    elif parameter.grad.is_sparse:
        parameter.grad = gradient.to_sparse(parameter.grad.sparse_dim())
    else:
        parameter.grad.detach().copy_(gradient)


def snapped(factor: float) -> float:
    """A factor is nearly always a count of ranks or micro-batches, measured with rounding."""
    whole = round(max(factor, 1 / factor))
    exact = whole if factor > 1 else 1 / whole
    return exact if math.isclose(factor, exact, rel_tol=_RATIO_SLACK) else factor


class _Scaling:
    def __init__(self, scale: Scale) -> None:
        self.factor, self.world, self.first_step = snapped(scale.factor), scale.world, scale.first_step
        self.unhooked = None if scale.tensors is None else set(scale.tensors)

    def backward(self, call: Call, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.factor == 1 or steps.in_backward() or thread.module_depth:
            return call(tensors, *args, **kwargs)
        if self.world is not None and not replicas.is_as_measured("gradient-scale", self.world):
            return call(tensors, *args, **kwargs)
        part = "the gradient" if self.unhooked is None else "the gradient of the tensors that were off"
        notes.changed("gradient-scale", f"{part} is multiplied by {self.factor:.4g}, to match the reference's")
        if self.unhooked is None:
            tensors = tensors * self.factor if isinstance(tensors, Tensor) else [t * self.factor for t in tensors]
        elif self.unhooked:
            for tag, parameter in _parameters().items():
                if tag in self.unhooked and parameter.requires_grad:
                    self.unhooked.remove(tag)
                    parameter.register_hook(lambda gradient: gradient * self.factor)
        return call(tensors, *args, **kwargs)

    def before_step(self, optimizer: Optimizer) -> None:
        """With only a record, the first step must have the reference's weights and, up to a factor, its gradient."""
        if not self.first_step or position().steps:
            return
        ratios = [] if progress.step() else self._ratios()
        if len(ratios) < 2 or max(ratios) > (1 + _RATIO_SLACK) * min(ratios):
            notes.could_not(
                "gradient-scale",
                "the first step does not have the record's weights, samples and noise, so the gradient's scale is "
                "not measured and not changed. `samerun check` measures it",
            )
            return
        self.factor = snapped(statistics.median(ratios))
        for parameter in steps.parameters_of(optimizer):
            if parameter.grad is not None and self.factor != 1:
                parameter.grad.mul_(self.factor)

    def _ratios(self) -> list[float]:
        largest = max(gradient for _, gradient in self.first_step.values())
        ratios = []
        for tag, parameter in _parameters().items():
            weight, gradient = self.first_step.get(tag, (0.0, 0.0))
            # A gradient that is zero but for rounding has no ratio.
            if gradient > 1e-4 * largest:
                own = 0.0 if parameter.grad is None else float(parameter.grad.norm())
                if not own > 0 or not math.isclose(float(parameter.detach().norm()), weight, rel_tol=1e-5):
                    return []
                ratios.append(gradient / own)
        return ratios


def install_averaging(measured: Measured) -> None:
    averaging = _Averaging(measured.unsynced or [], measured.replicas if measured.unsynced is None else [])
    steps.backward_ended.connect(averaging.after_backward)
    steps.gradients_ready.connect(averaging.before_step)


def install_scaling(measured: Measured) -> None:
    if measured.scale is not None:
        scaling = _Scaling(measured.scale)
        intercept("torch.autograd:backward", Layer.REMEDY, scaling.backward)
        steps.gradients_ready.connect(scaling.before_step)
