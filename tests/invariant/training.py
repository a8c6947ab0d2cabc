"""A script written with the library, run on 1, 2 and 4 processes for test_processes.py."""

import random

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from invariant.ranks import on_ranks, save
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from samerun import invariant
from samerun._core.errors import SamerunError


class Sentences:
    """Of unequal lengths, and augmented from all three global generators."""

    def __len__(self):
        # The last batch of each epoch has fewer samples than there are processes.
        return 4 * 12 + 3

    def __getitem__(self, index):
        tokens = (torch.arange(3 + index % 6) * (index % 5 + 1)) % 19 + 1
        tokens[random.randrange(len(tokens))] = np.random.randint(1, 20)
        return index, tokens.roll(int(torch.randint(2, ())))


def collate(rows):
    indices, tokens = zip(*rows, strict=True)
    return torch.tensor(indices), pad_sequence(tokens, batch_first=True)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(20, 8), nn.Linear(8, 24), nn.Linear(8, 20)
        self.drop = invariant.Dropout(0.2)

    def block(self, x):
        mixed = invariant.attention(*self.qkv(x).chunk(3, -1), dropout_p=0.2 * self.training, is_causal=True)
        return x + self.drop(mixed)

    def forward(self, tokens):
        x = self.drop(self.embed(tokens))
        if self.training:
            x = x + torch.rand(()) * invariant.randn(x.shape)
        return self.head(checkpoint(self.block, x, use_reentrant=False))


def train(device_batch, seed=0, stop=None, saved=None, workers=0):
    invariant.seed(seed)
    model = DistributedDataParallel(Model())
    plan = invariant.plan(samples=51, global_batch=12, learning_rate=0.1, epochs=10, device_batch=device_batch)
    optimizer = torch.optim.SGD(model.parameters(), plan.learning_rate, momentum=0.9)
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    loader = invariant.Loader(
        Sentences(),
        plan.global_batch,
        epochs=plan.epochs,
        accumulation=plan.accumulation,
        start=saved["steps"] if saved else 0,
        collate_fn=collate,
        num_workers=workers,
    )
    for step in loader:
        targets = step.total(lambda batch: (batch[1][:, 1:] > 0).sum())
        for _, tokens in step.accumulate(model):
            losses = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], ignore_index=0, reduction="none")
            step.mean(losses, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step.number + 1 == stop:
            break
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": step.number + 1}


def evaluate():
    seen, total, mean = [], 0, 0
    for step in invariant.Loader(range(1, 12), 5, shuffle=False, accumulation=2):
        seen += map(int, step.gather(lambda batch: batch))
        total += int(step.total(torch.sum))
        mean += sum(step.mean(batch.double()) for batch in step)
    dist.all_reduce(mean)
    return seen, total, float(mean) / dist.get_world_size()


def weighted_gradient():
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False))
    own = torch.arange(10.0).tensor_split([1, 3, 3][: dist.get_world_size() - 1])[dist.get_rank()]
    invariant.mean(model(own[:, None])).backward()
    return model.module.weight.grad.item()


def seed_per_rank():
    invariant.seed(dist.get_rank())
    alone = [int(index) for step in invariant.Loader(range(4), 4, alone=True) for batch in step for index in batch]
    try:
        invariant.Loader(range(4), 4)
    except SamerunError as error:
        return sorted(alone), str(error)


def everything(device_batch, workers, saved):
    return {
        "whole": train(device_batch, workers=workers),
        "part": train(device_batch, stop=17),
        "resumed": saved and train(device_batch, saved=saved),
        "evaluation": evaluate(),
        "gradient": weighted_gradient(),
        "seed per rank": seed_per_rank(),
    }


if __name__ == "__main__":
    results = {2: on_ranks(2, everything, 4, 2, None)}
    results[1] = on_ranks(1, everything, 12, 0, results[2][0]["part"])
    results[4] = on_ranks(4, everything, 3, 0, results[2][0]["part"])
    save({**results, "next seed": on_ranks(1, train, 12, 1)[0]})
