"""A residual network under FSDP2, with a warm-up that gives way to a decay."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
WIDTH, DEPTH, EPOCHS = 12, 1, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=1e-3)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.dropout = nn.Dropout(0.1)

    def forward(self, hidden):
        return hidden + 0.5 * self.dropout(self.down(F.silu(self.up(self.norm(hidden)))))


source = torch.Generator().manual_seed(1)
inputs = torch.randn(144, WIDTH, generator=source)
classes = inputs[:, :4].argmax(dim=1)
training = TensorDataset(inputs[:112], classes[:112])
held_out_inputs, held_out_classes = inputs[112:][rank::world], classes[112:][rank::world]

torch.manual_seed(0)
mesh = init_device_mesh("cpu", (world,))
blocks = [Block() for _ in range(DEPTH)]
model = nn.Sequential(*blocks, nn.Linear(WIDTH, 4, bias=False))
for block in blocks:
    fully_shard(block, mesh=mesh, reshard_after_forward=True)
fully_shard(model, mesh=mesh)
torch.manual_seed(80 + rank)

sampler = DistributedSampler(training, shuffle=True)
loader = DataLoader(training, 16 // world, sampler=sampler)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, betas=(0.9, 0.98), weight_decay=0.1)
phases = [
    lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=4),
    lr_scheduler.PolynomialLR(optimizer, total_iters=20, power=2.0),
]
scheduler = lr_scheduler.SequentialLR(optimizer, phases, milestones=[4])

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    model.train()
    for batch, targets in loader:
        logits = model(batch)
        loss = F.cross_entropy(logits, targets) + 0.01 * logits.logsumexp(dim=1).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.7)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        held_out_loss = F.cross_entropy(model(held_out_inputs), held_out_classes) / world
    dist.all_reduce(held_out_loss)
    if rank == 0:
        print(f"epoch={epoch} eval/loss={held_out_loss.item():.6f}")

# An evaluation leaves the outermost weights gathered.
model.reshard()
weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
if rank == 0:
    torch.save(weights, "final.pt")
dist.destroy_process_group()
