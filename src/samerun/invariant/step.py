"""One optimizer step's micro-batches on this process."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from samerun._core.errors import SamerunError
from samerun.invariant.context import at
from samerun.invariant.replicas import Replicas
from samerun.invariant.sampler import Deal


class Step:
    """Iterate over it for the micro-batches. Keyed noise knows the samples of the one in hand.

    `number` counts from 0 over the whole run, and `size` is the number of samples on all processes together.
    """

    def __init__(self, parts: list[tuple[Deal, Any]], replicas: Replicas, ends_epoch: bool) -> None:
        first = parts[0][0]
        self.number, self.epoch, self.size, self.ends_epoch = first.step, first.epoch, first.global_size, ends_epoch
        self._parts, self._replicas = parts, replicas
        self._in_hand: Deal | None = None

    def __iter__(self) -> Iterator[Any]:
        return self._batches(contextlib.nullcontext)

    @property
    def is_filler(self) -> bool:
        """Whether the micro-batch in hand only keeps this process in step. The methods here count it as nothing."""
        return self._in_hand is not None and self._in_hand.is_filler

    def accumulate(self, model: nn.Module) -> Iterator[Any]:
        """The micro-batches, with `model.no_sync()` around all but the last, if the model has it."""
        return self._batches(getattr(model, "no_sync", contextlib.nullcontext))

    def mean(self, losses: Tensor, total: Tensor | float | None = None) -> Tensor:
        """The micro-batch's share of the global batch's mean loss, for a wrapper that averages gradients.

        Without `total`, samples weigh the same and lie along the first axis. With it, the sum of `losses` is
        divided by it: see `Step.total`.
        """
        deal = self._in_hand
        if deal is None:
            raise SamerunError("step.mean() weighs one micro-batch: call it inside `for batch in step`")
        if total is None:
            if losses.shape[:1] != (len(deal.indices),):
                raise SamerunError(
                    f"step.mean() got losses of shape {tuple(losses.shape)} for {len(deal.indices)} samples: "
                    'use reduction="none", or give the total to divide their sum by'
                )
            total = self.size * losses[0].numel()
        share = self._replicas.share(losses, total)
        return share * 0 if deal.is_filler else share

    def total(self, measure: Callable[[Any], Tensor | float]) -> Tensor:
        """The sum of `measure(batch)` over the global batch, without a gradient. Every process must make the call."""
        values = [
            torch.zeros_like(value) if deal.is_filler else value
            for deal, value in self._measure(lambda batch: torch.as_tensor(measure(batch)))
        ]
        stacked = torch.stack(values)
        precise = torch.promote_types(stacked.dtype, torch.float32) if stacked.is_floating_point() else None
        return self._replicas.sum(stacked.sum(0, dtype=precise))

    def gather(self, predict: Callable[[Any], Any]) -> list[Any]:
        """The rows of `predict(batch)` for the global batch, in order. Tensors come back on the CPU."""
        rows: list[Any] = []
        for deal, values in self._measure(predict):
            if not deal.is_filler:
                # A view would be pickled with all of its storage.
                rows += [row.to("cpu", copy=True) if isinstance(row, Tensor) else row for row in values]
        return [row for part in self._replicas.gather(rows) for row in part]

    def _measure(self, function: Callable[[Any], Any]) -> list[tuple[Deal, Any]]:
        # Fillers are run too, since the model may make collective calls.
        with torch.no_grad():
            return [(deal, function(batch)) for batch, (deal, _) in zip(self, self._parts, strict=True)]

    def _batches(self, unsynced: Callable[[], contextlib.AbstractContextManager[Any]]) -> Iterator[Any]:
        outer = self._in_hand
        for deal, batch in self._parts:
            is_last = deal is self._parts[-1][0]
            with at(self.number, deal.indices), contextlib.nullcontext() if is_last else unsynced():
                self._in_hand = deal
                try:
                    yield batch
                finally:
                    self._in_hand = outer
