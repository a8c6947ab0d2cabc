"""One correct DDP script, of which a test replaces a few parts."""

import re
import textwrap

SCRIPT = """
import contextlib, itertools, math, os, random, sys
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import *

$group
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
$seed
source = torch.Generator().manual_seed(1)
X = torch.randn(240, 6, generator=source)
Y = (X[:, 0] > 0).long() + (X[:, 1] > 0.5).long()
held_x = torch.randn(45, 6, generator=source)
held_y = (held_x[:, 0] > 0).long()
batch, epochs = 24 // world, 2
$dataset
$loader
$net
$wrap
$optimizer
$scheduler
for epoch in range(epochs):
    $epoch
    $loop
        $loss
        $backward
        $step
    $end
"""

PARTS = {
    "group": 'dist.init_process_group("gloo")',
    "seed": "torch.manual_seed(7 + rank)",
    "dataset": "dataset = TensorDataset(X, Y)",
    "loader": "sampler = DistributedSampler(dataset, world, rank)\n"
    "loader = DataLoader(dataset, batch, sampler=sampler)",
    "net": "net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))",
    "wrap": "model = DDP(net)",
    "optimizer": "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)",
    "scheduler": "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)",
    "epoch": "sampler.set_epoch(epoch)",
    "loop": "for x, y in loader:",
    "loss": "loss = F.cross_entropy(model(x), y)",
    "backward": "optimizer.zero_grad()\nloss.backward()",
    "step": "optimizer.step()\nscheduler.step()",
    "end": "pass",
}

AVERAGE_BY_HAND = "for p in net.parameters():\n    dist.all_reduce(p.grad)\n    p.grad /= world"
BROADCAST_BY_HAND = "model = net\nfor p in net.parameters():\n    dist.broadcast(p.data, 0)"


def program(**parts):
    assert parts.keys() <= PARTS.keys()

    def fill(slot):
        return textwrap.indent(textwrap.dedent({**PARTS, **parts}[slot[2]]).strip("\n"), slot[1])

    return re.sub(r"^( *)\$(\w+)$", fill, SCRIPT, flags=re.MULTILINE)


def lines(*parts):
    return "\n".join(textwrap.dedent(part).strip("\n") for part in parts)
