"""A convolutional classifier under DDP. Its data set augments, in a loader's worker."""

import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
EPOCHS = 3
BATCH = 16


class Stripes(Dataset):
    def __init__(self, size, augment, seed):
        source = torch.Generator().manual_seed(seed)
        self.labels = torch.randint(3, (size,), generator=source)
        self.pixels = torch.randint(160, (size, 1, 8, 8), generator=source)
        for picture, label in zip(self.pixels, self.labels, strict=True):
            picture[0, label * 2] += 90
        self.augment = augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        picture = self.pixels[index] / 255
        if self.augment:
            if random.random() < 0.5:
                picture = picture.flip(-1)
            picture = picture * random.uniform(0.8, 1.2) + 0.05 * torch.randn_like(picture)
        return (picture - 0.35) / 0.22, self.labels[index]


@torch.no_grad()
def accuracy_and_loss(network, loader):
    network.eval()
    totals = torch.zeros(3)
    for pictures, labels in loader:
        logits = network(pictures)
        hits = (logits.argmax(1) == labels).sum()
        totals += torch.tensor([hits, F.cross_entropy(logits, labels, reduction="sum"), len(labels)])
    dist.all_reduce(totals)
    return (totals[:2] / totals[2]).tolist()


def main():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1, bias=False),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(64, 3),
    )
    model = nn.parallel.DistributedDataParallel(network)
    torch.manual_seed(10 + rank)
    random.seed(10 + rank)

    training, held_out = Stripes(128, augment=True, seed=1), Stripes(48, augment=False, seed=2)
    sampler = DistributedSampler(training, shuffle=True)
    loader = DataLoader(training, BATCH // world, sampler=sampler, num_workers=1, drop_last=True)
    held_out_loader = DataLoader(held_out, 12, sampler=DistributedSampler(held_out, shuffle=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-3, nesterov=True)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, milestones=[2], gamma=0.2)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        model.train()
        for pictures, labels in loader:
            loss = F.cross_entropy(model(pictures), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()
        accuracy, held_out_loss = accuracy_and_loss(model, held_out_loader)
        if rank == 0:
            print(f"epoch {epoch}: val_accuracy {accuracy:.4f} val_loss {held_out_loss:.6f}")
    if rank == 0:
        torch.save(network.state_dict(), "final.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
