"""One seed keeps the ranks' data order in step, and so also gives them the same dropout masks.

To see the finding, and a patch that gives each rank its own masks and leaves the data order alone:

    samerun check -n 2 --diff examples/dropout.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

SEED = 42
LETTERS, LENGTH = 12, 6

dist.init_process_group("gloo")
torch.manual_seed(SEED)

# The task is to name a word's first letter.
words = torch.randint(LETTERS, (128, LENGTH))
sampler = DistributedSampler(words, seed=SEED)
loader = DataLoader(words, batch_size=16 // dist.get_world_size(), sampler=sampler)

model = DistributedDataParallel(
    nn.Sequential(nn.Embedding(LETTERS, 8), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8 * LENGTH, LETTERS))
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

for epoch in range(2):
    sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), batch[:, 0])
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"epoch {epoch} loss: {loss:.3f}")
dist.destroy_process_group()
