"""Trains a classifier with Accelerate. It goes on from its checkpoint, if it finds one."""

import argparse
import random
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, Sampler

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint-step", type=int)
options = parser.parse_args()


class Reshuffled(Sampler):
    def __init__(self, rows):
        self.order = list(range(len(rows)))
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.order = random.Random(epoch).sample(range(len(self.order)), len(self.order))

    def __iter__(self):
        return iter(self.order)

    def __len__(self):
        return len(self.order)


accelerator = Accelerator(cpu=True)
torch.manual_seed(3)
rows = [(point, (point[:3] * point[3:]).argmax()) for point in torch.randn(240, 6)]
model = nn.Sequential(nn.Linear(6, 20), nn.SiLU(), nn.Linear(20, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
loader = DataLoader(rows, batch_size=20 // accelerator.num_processes, sampler=Reshuffled(rows))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

first_epoch = seen = 0
if Path("checkpoint").exists():
    accelerator.load_state("checkpoint")
    first_epoch, seen = divmod(options.checkpoint_step, len(loader))

for epoch in range(first_epoch, 4):
    loader.set_epoch(epoch)
    batches = accelerator.skip_first_batches(loader, seen) if seen else loader
    for step, (points, classes) in enumerate(batches, epoch * len(loader) + seen + 1):
        optimizer.zero_grad()
        accelerator.backward(nn.functional.cross_entropy(model(points), classes))
        optimizer.step()
        if step == options.checkpoint_step:
            accelerator.save_state("checkpoint")
    seen = 0
accelerator.save(accelerator.unwrap_model(model).state_dict(), "weights.pt")
