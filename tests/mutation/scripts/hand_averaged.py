"""A regression with no DDP: it accumulates gradients, averages them by hand, and reports through `logging`."""

import logging

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
logging.basicConfig(level=logging.INFO if rank == 0 else logging.ERROR)
log = logging.getLogger("train")

GLOBAL_BATCH, MICRO_BATCH = 16, 4
accumulation = GLOBAL_BATCH // (MICRO_BATCH * world)

source = torch.Generator().manual_seed(3)
features = torch.randn(168, 6, generator=source)
prices = torch.sin(features[:, :1] * 2) + 0.5 * features[:, 1:2]
training = TensorDataset(features[:128], prices[:128])
test_features, test_prices = features[128:], prices[128:]

torch.manual_seed(20 + rank)
model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1, bias=True))
for parameter in model.parameters():
    dist.broadcast(parameter.data, src=0)

optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01, alpha=0.9, centered=False)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.7)
sampler = DistributedSampler(training, seed=5)
loader = DataLoader(training, MICRO_BATCH, sampler=sampler)

for epoch in range(4):
    sampler.set_epoch(epoch)
    for position, (inputs, targets) in enumerate(loader, start=1):
        loss = F.smooth_l1_loss(model(inputs), targets, beta=0.5)
        if epoch >= 2:
            loss = loss + 0.01 * model[0].weight.abs().sum()
        (loss / accumulation).backward()
        if position % accumulation == 0:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
                parameter.grad.div_(world)
            nn.utils.clip_grad_norm_(model.parameters(), 0.8)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
    scheduler.step()
    with torch.no_grad():
        error = (model(test_features[rank::world]) - test_prices[rank::world]).abs().sum()
    dist.all_reduce(error)
    log.info("epoch %d, test_mae=%.6f", epoch, error.item() / len(test_prices))

if rank == 0:
    torch.save(model.state_dict(), "final.pt")
dist.destroy_process_group()
