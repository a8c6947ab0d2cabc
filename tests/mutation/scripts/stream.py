"""Clicks read as a stream of shards, which the ranks divide. Metrics go to a file of JSON lines."""

import json
import math
import random
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
USERS, SHARD_SIZE = 10, 24


def read_shard(seed):
    source = random.Random(seed)
    for _ in range(SHARD_SIZE):
        user, seconds, price = source.randrange(USERS), source.expovariate(0.1), source.gauss(0.0, 1.0)
        dense = torch.tensor([math.log1p(min(seconds, 20.0)) / 3, price])
        yield {"user": user, "dense": dense, "clicked": torch.tensor(float(user % 2 - price > 0.4))}


class Clicks(IterableDataset):
    def __init__(self, shards):
        self.shards = shards
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        shards = list(self.shards)
        random.Random(self.epoch).shuffle(shards)
        for shard in shards[rank::world]:
            yield from read_shard(shard)


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(USERS, 4)
        self.dense = nn.Linear(2, 4)
        self.out = nn.Linear(8, 1)

    def forward(self, user, dense):
        user, dense = self.users(user), torch.tanh(self.dense(dense))
        return self.out(torch.cat([user * dense, user + dense], dim=1)).squeeze(1)


torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(ClickModel())
clicks = Clicks(range(6))
held_out = default_collate(list(read_shard(seed=99)))
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.15, lr_decay=0.01, initial_accumulator_value=0.1)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.25, total_iters=6)

for epoch in range(3):
    clicks.set_epoch(epoch)
    for batch in DataLoader(clicks, batch_size=12 // world):
        loss = F.binary_cross_entropy_with_logits(model(batch["user"], batch["dense"]), batch["clicked"])
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.2)
        optimizer.step()
        warm_up.step()
        model.zero_grad()
    if rank == 0:
        with torch.inference_mode():
            chances = model.module(held_out["user"], held_out["dense"]).sigmoid()
        brier = ((chances - held_out["clicked"]) ** 2).mean().item()
        with Path("metrics.jsonl").open("a") as metrics:
            metrics.write(json.dumps({"epoch": epoch, "val_brier": brier}) + "\n")

if rank == 0:
    torch.save(model.module.state_dict(), "final.pt")
dist.destroy_process_group()
