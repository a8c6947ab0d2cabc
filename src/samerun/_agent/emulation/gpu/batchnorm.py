"""SyncBatchNorm on the CPU, where PyTorch refuses it: statistics and gradients over all ranks' samples."""

from typing import Any

import torch
import torch.distributed as dist

from samerun._agent.emulation.gpu import switch
from samerun._agent.hooks.intercept import Call, Layer, intercept


def install() -> None:
    intercept("torch.nn.modules.batchnorm:SyncBatchNorm.forward", Layer.STAND_IN, _forward)
    refusal = "torch.nn.parallel.distributed:DistributedDataParallel._passing_sync_batchnorm_handle"
    intercept(refusal, Layer.STAND_IN, _accept)


def _accept(call: Call, ddp: Any, module: torch.nn.Module) -> None:
    is_synchronised = any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in module.modules())
    if not (is_synchronised and ddp.device_type == "cpu" and switch.ask("SyncBatchNorm")):
        call(ddp, module)


class _SumOverRanks(torch.autograd.Function):
    """Every rank's loss depends on the sum, so each term's gradient is a sum over ranks too."""

    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        total = term.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _sum_over_ranks(gradient, ctx.group), None


_sum_over_ranks: Call = _SumOverRanks.apply


def _forward(call: Call, layer: Any, input: torch.Tensor) -> Any:
    in_a_group = dist.is_available() and dist.is_initialized()
    if not (layer.training and input.is_cpu and in_a_group and switch.ask("SyncBatchNorm")):
        return call(layer, input)
    layer._check_input_dim(input)
    if dist.get_world_size(layer.process_group) == 1:
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, input)

    values = input.to(torch.promote_types(input.dtype, torch.float32))
    count, mean, variance = _statistics(values, layer.process_group)
    if layer.track_running_stats:
        _track(layer, mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
    shape = (-1, *[1] * (input.dim() - 2))
    scale = (variance + layer.eps).rsqrt().to(values.dtype)
    if layer.weight is not None:
        scale = scale * layer.weight
    output = (values - mean.to(values.dtype).view(shape)) * scale.view(shape)
    if layer.bias is not None:
        output = output + layer.bias.view(shape)
    return output.to(input.dtype)


def _statistics(values: torch.Tensor, group: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The count, mean and biased variance of each channel, in float64. Ranks may hold unequal batches, or none."""
    others = [0, *range(2, values.dim())]
    count = values.numel() // values.size(1)
    # Squares are taken about the local mean, so that a large mean does not swamp the variance.
    centre = values.detach().sum(others, keepdim=True) / max(count, 1)
    offsets = values - centre
    first, second, centre = (
        offsets.sum(others).double(),
        offsets.square().sum(others).double(),
        centre.flatten().double(),
    )
    local = [torch.full_like(centre, count), first + count * centre, second + (2 * first + count * centre) * centre]
    total, summed, squared = _sum_over_ranks(torch.stack(local), group)
    total = total.detach()
    mean = summed / total
    return total, mean, (squared / total - mean.square()).clamp(min=0)


def _track(layer: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    layer.num_batches_tracked.add_(1)
    share = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), share)
    layer.running_var.lerp_(variance.to(layer.running_var.dtype), share)
