"""A policy learns on the CPU and not on XLA, with no error on either.

Moving a model to XLA makes new parameters, so an optimizer that was built before the move updates tensors that are no
longer used. With torch_xla installed in the environment of `python`, and no TPU needed:

    samerun check --reference "python examples/device.py cpu" --candidate "python examples/device.py xla"
"""

import os
import sys

import torch
from torch import nn

device = sys.argv[1] if len(sys.argv) > 1 else "cpu"
if device == "xla":
    # XLA's CPU backend, without looking for a TPU.
    os.environ.setdefault("PJRT_DEVICE", "CPU")
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    import torch_xla

torch.manual_seed(0)
ARMS = 4
payouts = torch.randn(6, ARMS)

policy = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, ARMS), nn.Softmax(dim=1))
optimizer = torch.optim.SGD(policy.parameters(), lr=0.5)
policy.to(device)

for contexts in torch.randn(20, 32, 6):
    optimizer.zero_grad()
    reward = (policy(contexts.to(device)) * (contexts @ payouts).to(device)).sum(1).mean()
    (-reward).backward()
    optimizer.step()
    if device == "xla":
        torch_xla.sync()
print(f"reward: {reward.item():.3f}")
