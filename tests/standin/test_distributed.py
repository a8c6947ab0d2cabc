"""Groups, wrappers and SyncBatchNorm, with real ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from standin.isolation import from_every_rank, isolated, join_world, rank
from torch import nn

from samerun._agent.emulation.gpu import switch
from samerun._core.jobs import Job, StandIn

JOB = Job(stand_in=StandIn(gpus=2))


@isolated(JOB, ranks=2)
def test_nccl_collectives_and_ddp():
    device = torch.device("cuda", rank())
    join_world("nccl", device_id=device)
    dist.barrier(device_ids=[rank()])
    mine = torch.full((3,), float(rank()), device=device)
    stacked, share = torch.empty(2, 3, device=device), torch.empty(3, device=device)
    dist.all_gather_into_tensor(stacked, mine)
    dist.reduce_scatter_tensor(share, stacked, group=dist.new_group([0, 1], backend="cpu:gloo,cuda:nccl"))
    assert stacked.tolist() == [[0] * 3, [1] * 3] and share.tolist() == [2 * rank()] * 3
    names = [f"rank {rank()}"]
    dist.broadcast_object_list(names, device=device)
    assert names == ["rank 0"]

    layer = nn.Linear(3, 1).to(device)
    layer.register_forward_pre_hook(lambda _, args: names.append(args[0].device))
    model = nn.parallel.DistributedDataParallel(layer, device_ids=[rank()], output_device=rank())
    model(mine.cpu()).backward()
    assert layer.weight.grad.tolist() == [[0.5] * 3] and names[-1] == device


@isolated(JOB, ranks=2)
def test_seed_per_gpu_gives_other_masks_and_one_data_order():
    def masks_and_orders():
        mask = nn.functional.dropout(torch.ones(64 + rank()).cuda())[:64].tolist()
        return zip(*from_every_rank((mask, torch.randperm(64).tolist())), strict=True)

    torch.manual_seed(1)
    torch.cuda.manual_seed(1 + rank())
    join_world("nccl")
    torch.cuda.set_device(rank())
    masks, orders = masks_and_orders()
    assert masks[0] != masks[1] and orders[0] == orders[1]
    torch.manual_seed(1)
    masks, orders = masks_and_orders()
    assert masks[0] == masks[1] and orders[0] == orders[1]


@isolated(JOB, ranks=2, imports=["torch.distributed.fsdp", "torch.distributed.tensor"])
def test_sharding_on_a_cuda_mesh():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    join_world("gloo")
    mesh = dist.init_device_mesh("cuda", (2,))
    x = torch.full((1, 4), float(rank()), device="cuda")
    layer = fully_shard(nn.Linear(4, 2).cuda(), mesh=mesh)
    layer(x).sum().backward()
    assert layer.weight.grad.full_tensor().tolist() == [[0.5] * 4] * 2
    flat = FullyShardedDataParallel(nn.Linear(4, 2, bias=False), device_id=torch.cuda.current_device())
    flat(x).sum().backward()
    assert next(flat.parameters()).grad.tolist() == [0.5] * 4


@isolated(JOB, ranks=2)
def test_sync_batch_norm_equals_one_whole_batch():
    join_world("gloo")
    cases = [
        ((7, 3), 2, {}, 0),
        ((6, 3, 4, 5), 3, {"momentum": None}, 0),
        ((5, 3, 4), 0, {"affine": False}, 0),
        ((8, 3), 1, {"track_running_stats": False}, 0),
        ((32, 3), 20, {}, 1000),
    ]
    for seed, (shape, cut, options, offset) in enumerate(cases):
        torch.manual_seed(seed)
        whole = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(3, **options)
        for parameter in whole.parameters():
            nn.init.normal_(parameter)
        synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
        whole.double()
        rows = slice(cut, None) if rank() else slice(cut)
        for _ in range(2):
            x, weights = torch.randn(shape) + offset, torch.randn(shape)
            everything, part = x.double().requires_grad_(), x[rows].requires_grad_()
            expected, output = whole(everything), synced(part)
            (expected * weights).sum().backward()
            (output * weights[rows]).sum().backward()
        pairs = [(output, expected[rows]), (part.grad, everything.grad[rows])]
        pairs += zip(synced.buffers(), whole.buffers(), strict=True)
        for ours, theirs in zip(synced.parameters(), whole.parameters(), strict=True):
            pairs.append((sum(from_every_rank(ours.grad)), theirs.grad))
        for ours, theirs in pairs:
            torch.testing.assert_close(ours.double(), theirs.double(), rtol=1e-5, atol=2e-3 if offset else 1e-5)

    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2)))
    model(torch.randn(4, 2) + rank()).exp().sum().backward()
    assert torch.equal(*from_every_rank(model.module[1].running_var))


@pytest.mark.skipif(dist.is_nccl_available(), reason="it needs PyTorch's refusal to show that NCCL was asked for")
@isolated(Job(stand_in=StandIn(gpus=8)), ranks=2)
def test_nccl_is_kept_for_a_world_that_fits_the_real_gpus():
    switch.present = 2
    with pytest.raises(RuntimeError, match="doesn't have NCCL built in"):
        join_world("nccl")


@isolated(Job(stand_in=StandIn(gpus=8)), ranks=2)
def test_nccl_becomes_gloo_for_a_world_with_too_few_real_gpus():
    switch.present = 1
    join_world("nccl")
    assert dist.get_backend() == dist.get_backend(dist.new_group([0, 1], backend="nccl")) == "gloo"
    # Or one rank might end while the other is still connecting.
    dist.barrier()
