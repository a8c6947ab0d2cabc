"""A recipe that was tuned on one process, and is moved to two as it is.

Three things change unasked: the global batch doubles, the warm-up covers twice as much of the run, and both ranks
draw the same dropout masks. To measure what each one costs:

    samerun why -n 2 --metric accuracy --max-runs 10 --warm examples/scale_out.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH_SIZE = 16
WARMUP_STEPS = 30
FEATURES, CLASSES = 96, 24

dist.init_process_group("gloo")
torch.manual_seed(0)

# Noisy copies of one prototype for each class.
fixed = torch.Generator().manual_seed(1)
labels = torch.randint(CLASSES, (8640,), generator=fixed)
prototypes = torch.randn(CLASSES, FEATURES, generator=fixed)
features = prototypes[labels] + torch.randn(len(labels), FEATURES, generator=fixed)
train = TensorDataset(features[:640], labels[:640])
sampler = DistributedSampler(train)
loader = DataLoader(train, batch_size=BATCH_SIZE, sampler=sampler)

network = nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, CLASSES))
model = DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.012)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / WARMUP_STEPS))

for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()

if dist.get_rank() == 0:
    network.eval()
    with torch.no_grad():
        correct = network(features[640:]).argmax(1) == labels[640:]
    print(f"accuracy: {correct.float().mean():.4f}")
dist.destroy_process_group()
