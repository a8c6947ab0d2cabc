import copy
import os

import accelerate
import torch
import torch.nn.functional as F
from accelerate import Accelerator, PartialState
from torch.utils.data import DataLoader

del os.environ["ACCELERATE_USE_CPU"]
assert Accelerator(cpu=True).num_processes == PartialState().num_processes == 2
accelerator, seed = Accelerator(), 3
rank = accelerator.process_index

accelerate.utils.set_seed(seed, device_specific=True)
assert len(accelerator.gather(torch.rand(1)).unique()) == 2
loader = accelerator.prepare(DataLoader(range(8), 2, shuffle=True))
assert sorted(accelerator.gather(torch.cat(list(loader))).tolist()) == list(range(8))

torch.manual_seed(seed)
x, y, alone = torch.randn(8, 4), torch.tensor([0, -100, -100, -100, 1, 0, 1, 1]), torch.nn.Linear(4, 2)
model = accelerator.prepare(copy.deepcopy(alone))
F.cross_entropy(alone(x), y).backward()
x, y = x.chunk(2)[rank], y.chunk(2)[rank]
loss_sum, count = F.cross_entropy(model(x), y, reduction="sum"), (y >= 0).sum()
accelerator.backward(loss_sum * accelerator.num_processes / accelerator.reduce(count))
torch.testing.assert_close(model.module.weight.grad, alone.weight.grad)

with model.join():
    for _ in range(1 + rank):
        accelerator.backward(model(x).sum())
accelerator.wait_for_everyone()
os._exit(0)
