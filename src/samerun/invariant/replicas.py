"""Sums and means over the processes that share a global batch."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samerun._core.errors import SamerunError
from samerun._tensors import exchange


@dataclass(frozen=True)
class Replicas:
    """A data-parallel group. The default is a process on its own."""

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None") -> "Replicas":
        if exchange.has_group():
            return cls(dist.get_rank(group), dist.get_world_size(group), group)
        launched = os.environ.get("WORLD_SIZE", "1")
        if launched.isdigit() and int(launched) > 1:
            raise SamerunError(
                f"WORLD_SIZE is {launched}, but there is no process group: call init_process_group first"
            )
        return cls()

    def sum(self, value: Tensor) -> Tensor:
        return exchange.summed(value, self.group) if self.size > 1 else value

    def gather(self, value: Any) -> list[Any]:
        return exchange.gathered(value, self.group) if self.size > 1 else [value]

    def share(self, losses: Tensor, total: Tensor | float) -> Tensor:
        """The loss whose gradient, once averaged over the processes, is that of the global sum over `total`."""
        # A sum overflows in half precision long before a mean does.
        summed = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        # A global batch with nothing to count has no gradient, where 0 / 0 would ruin the weights.
        return summed * self.size / (total + (total == 0))


def mean(losses: Tensor, count: Tensor | float | None = None, *, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """This process's share of the mean over all processes, for a wrapper that averages gradients, as DDP does.

    `count` is how many terms this process adds to the mean in this optimizer step, over all its micro-batches.
    It defaults to the number of `losses`. Every process must make the call.
    """
    replicas = Replicas.of(group)
    own = torch.as_tensor(losses.numel() if count is None else count, device=losses.device).detach()
    return replicas.share(losses, replicas.sum(own.to(torch.promote_types(losses.dtype, torch.float32))))
