"""The optimizer has its schedule inside it, and the script gives it the wrong length on several processes.

The sharded loader is already shorter, so dividing by the number of processes again ends the schedule halfway through
the run. The learning rate in `param_groups` never changes; only the size of the updates shows it:

    samerun check -n 2 examples/horizon.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 4


class DecayingSGD(torch.optim.Optimizer):
    """Its rate falls in a line to 0 over `total_steps`."""

    def __init__(self, parameters, lr, total_steps):
        super().__init__(parameters, {"lr": lr, "total_steps": total_steps})
        self.steps_taken = 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            rate = group["lr"] * max(0, 1 - self.steps_taken / group["total_steps"])
            for weight in group["params"]:
                weight -= rate * weight.grad
        self.steps_taken += 1


dist.init_process_group("gloo")
processes = dist.get_world_size()
torch.manual_seed(0)

x = torch.randn(512, 8)
y = (x @ torch.randn(8, 1)).tanh()
train = TensorDataset(x[:384], y[:384])
sampler = DistributedSampler(train)
loader = DataLoader(train, batch_size=32 // processes, sampler=sampler)

network = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
model = DistributedDataParallel(network)
optimizer = DecayingSGD(model.parameters(), lr=0.03, total_steps=EPOCHS * len(loader) // processes)

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

if dist.get_rank() == 0:
    with torch.no_grad():
        print(f"test_error: {nn.functional.mse_loss(network(x[384:]), y[384:]):.4f}")
dist.destroy_process_group()
