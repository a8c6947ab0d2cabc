"""A student learns from a frozen teacher, with a temperature that falls. Its settings are command-line defaults."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--batch", type=int, default=16)
parser.add_argument("--rate", type=float, default=0.2)
parser.add_argument("--temperature", type=float, default=4.0)
parser.add_argument("--soft-share", type=float, default=0.7)
parser.add_argument("--hard-from", type=int, default=2)
args = parser.parse_args()

torch.manual_seed(0)
teacher = nn.Sequential(
    nn.Linear(10, 24), nn.BatchNorm1d(24, eps=0.01), nn.ReLU(), nn.Dropout(0.3), nn.Linear(24, 5, bias=False)
)
nn.init.normal_(teacher[-1].weight, std=0.8)
teacher.eval()
teacher.requires_grad_(False)
student = nn.Sequential(nn.Linear(10, 12), nn.Mish(), nn.Linear(12, 5))
model = nn.parallel.DistributedDataParallel(student)

source = torch.Generator().manual_seed(1)
points = torch.randn(140, 10, generator=source)
training, held_out = random_split(TensorDataset(points, points[:, :5].argmax(1)), [112, 28], generator=source)
sampler = DistributedSampler(training)
loader = DataLoader(training, args.batch // world, sampler=sampler)
held_out_loader = DataLoader(held_out, 7, sampler=DistributedSampler(held_out, shuffle=False))
optimizer = torch.optim.SGD(model.parameters(), lr=args.rate, momentum=0.9)
scheduler = torch.optim.lr_scheduler.OneCycleLR(
    optimizer, args.rate, epochs=args.epochs, steps_per_epoch=len(loader), pct_start=0.25, cycle_momentum=True
)


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(world)]
    dist.all_gather(parts, tensor)
    return torch.cat(parts)


for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    temperature = max(2.0, args.temperature - epoch)
    for inputs, labels in loader:
        with torch.no_grad():
            soft_targets = F.softmax(teacher(inputs) / temperature, dim=1)
        logits = model(inputs)
        loss = F.kl_div(F.log_softmax(logits / temperature, dim=1), soft_targets, reduction="batchmean")
        loss = loss * temperature**2
        if epoch >= args.hard_from:
            loss = args.soft_share * loss + (1 - args.soft_share) * F.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    with torch.no_grad():
        batches = [(student(inputs), labels) for inputs, labels in held_out_loader]
    logits, labels = (gathered(torch.cat(column)) for column in zip(*batches, strict=True))
    top_two = (logits.topk(2).indices == labels.unsqueeze(1)).any(dim=1).float().mean()
    if rank == 0:
        print(f"Epoch {epoch}  test_top2: {top_two:.4f}  test_loss: {F.cross_entropy(logits, labels):.6f}")

if rank == 0:
    torch.save(student.state_dict(), "final.pt")
dist.destroy_process_group()
