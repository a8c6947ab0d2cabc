"""Tells three spirals apart, under DistributedDataParallel. It has one fault, which no log would show."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

GLOBAL_BATCH = 32
EPOCHS = 4


def spirals(count: int) -> tuple[Tensor, Tensor]:
    source = torch.Generator().manual_seed(1)
    arm = torch.arange(count) % 3
    radius = 0.2 + torch.rand(count, generator=source)
    angle = arm * 2 * math.pi / 3 + 2 * radius + 0.1 * torch.randn(count, generator=source)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(42)

    points, arms = spirals(640)
    train_set = TensorDataset(points[:512], arms[:512])
    sampler: DistributedSampler[int] = DistributedSampler(train_set)
    loader = DataLoader(train_set, batch_size=GLOBAL_BATCH // dist.get_world_size(), sampler=sampler)
    net = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Dropout(0.3), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))
    model = DistributedDataParallel(net)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()

    if dist.get_rank() == 0:
        with torch.no_grad():
            right = net.eval()(points[512:]).argmax(dim=1) == arms[512:]
        print(f"accuracy {right.float().mean():.3f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
