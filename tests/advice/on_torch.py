import copy
import itertools
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info


def of_all_ranks(value):
    values = [None] * world_size
    dist.all_gather_object(values, value)
    return values


def are_shards(own, total):
    return sorted(itertools.chain(*of_all_ranks(list(own)))) == list(range(total))


def agree(tensor):
    return torch.equal(*of_all_ranks(tensor.detach()))


torch.distributed.init_process_group()
rank, world_size, seed = dist.get_rank(), dist.get_world_size(), 3
assert world_size == 2

torch.manual_seed(seed * world_size + rank)
assert not agree(torch.rand(4))
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
for t in model.state_dict().values():
    dist.broadcast(t, src=0)
assert agree(model[0].weight)
assert type(nn.SyncBatchNorm.convert_sync_batchnorm(model)[1]) is nn.SyncBatchNorm
assert not model.eval().training and model.train().training

dataset = samples = list(range(10))
assert are_shards(samples[rank::world_size], 10)
assert are_shards(itertools.islice(samples, rank, None, world_size), 10)
assert are_shards(DataLoader(dataset, None, sampler=DistributedSampler(dataset)), 10)
sampler, orders = DistributedSampler(dataset, shuffle=True), set()
for epoch in range(3):
    sampler.set_epoch(epoch)
    orders.add(tuple(sampler))
assert len(orders) == 3
mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
assert are_shards(DistributedSampler(dataset, mesh["dp"].size(), mesh.get_local_rank("dp")), 10)
dataset = list(range(7))
assert are_shards(DataLoader(dataset, None, sampler=range(rank, len(dataset), world_size)), 7)
seeds = list(DataLoader(range(2), None, num_workers=2, collate_fn=lambda _: get_worker_info().seed))
assert len(set(itertools.chain(*of_all_ranks(seeds)))) == 4

torch.manual_seed(seed)
rows, alone = torch.randn(8, 4), nn.Linear(4, 4)
model = DistributedDataParallel(copy.deepcopy(alone))
alone(rows).logsumexp(0).sum().backward()
z = model(rows.chunk(world_size)[rank])
parts = [torch.empty_like(z) for _ in range(world_size)]
dist.all_gather(parts, z)
parts[rank] = z + (world_size - 1) * (z - z.detach())
torch.cat(parts).logsumexp(0).sum().backward()
torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)
with model.join():
    for _ in range(1 + rank):
        model(rows).sum().backward()

p = nn.Parameter(torch.ones(1))
(p * rank).sum().backward()
dist.all_reduce(p.grad)
p.grad /= world_size
assert p.grad == 0.5

model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards")))
for is_last in (False, True):
    model.set_requires_all_reduce(True) if is_last else model.set_requires_all_reduce(False)
    model(rows + rank).square().sum().backward()
assert agree(model.weight.grad.to_local())

model = nn.ModuleDict({"table": nn.Embedding(4, 4), "head": nn.Linear(4, 4, bias=False)})
model.head.weight = model.table.weight
assert len(list(model.parameters())) == 1
with torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
    assert model.head(rows).dtype is torch.float32
model.register_buffer("cache", rows, persistent=False)
assert "cache" not in model.state_dict()

epochs, loader, accumulation = 2, DataLoader(range(40), 2), 4
total_steps = epochs * len(loader) // accumulation
assert (total_steps, round(0.2 * total_steps)) == (10, 2)
optimizer, scaler = torch.optim.SGD(model.parameters(), 1.0), torch.amp.GradScaler("cpu")
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_steps)
optimizer.step()
scheduler.step()
torch.save([optimizer.state_dict(), scheduler.state_dict(), scaler.state_dict(), torch.get_rng_state()], f"{rank}.pt")
expected, (settings, schedule, scale, state) = torch.rand(2), torch.load(f"{rank}.pt")
torch.set_rng_state(state)
assert torch.equal(torch.rand(2), expected)
assert (settings["param_groups"][0]["lr"], schedule["last_epoch"], scale["scale"]) == (0.9, 1, 65536)
dist.barrier()
os._exit(0)
