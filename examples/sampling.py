"""Four processes with batches of 8 should train as one does with 32, and no log shows why they do not.

Each pair of related items is contrasted with an item picked at random. All ranks have one seed, so they pick the same
ones, and a step sees 8 different negatives where the reference sees 32:

    samerun check -n 4 examples/sampling.py --batch-size {32/n}
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

ITEMS = 200


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, 8)

    def forward(self, pairs):
        anchors, related = self.items(pairs).unbind(1)
        negatives = self.items(torch.randint(ITEMS, (len(pairs),)))
        return nn.functional.softplus((anchors * (negatives - related)).sum(1)).mean()


parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)

pairs = torch.tensor([(item, (item + step) % ITEMS) for item in range(ITEMS) for step in (1, 2)])[:384]
sampler = DistributedSampler(pairs)
loader = DataLoader(pairs, batch_size=args.batch_size, sampler=sampler)
model = DistributedDataParallel(Ranker())
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch} loss: {loss:.3f}")
dist.destroy_process_group()
