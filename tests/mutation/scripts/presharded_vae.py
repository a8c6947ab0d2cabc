"""A VAE whose ranks each load their own part of the data, with no distributed sampler. Metrics go to a CSV file."""

import csv
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
SENSORS, LATENT = 8, 3


def load_part(seed, rows=32):
    source = torch.Generator().manual_seed(seed)
    phases = 3.0 * torch.rand(rows, 1, generator=source)
    return torch.cos(phases + 0.5 * torch.arange(SENSORS)) + 0.1 * torch.randn(rows, SENSORS, generator=source)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(SENSORS, 12), nn.Tanh(), nn.Linear(12, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, 12), nn.ELU(), nn.Linear(12, SENSORS))

    def forward(self, readings):
        centre, log_variance = self.encoder(readings).chunk(2, dim=1)
        latent = centre + torch.exp(0.5 * log_variance) * torch.randn_like(centre) if self.training else centre
        divergence = 0.5 * (centre.square() + log_variance.exp() - 1 - log_variance).sum(dim=1)
        return self.decoder(latent), divergence


class Experiment:
    def __init__(self):
        torch.manual_seed(70 + rank)
        self.model = nn.parallel.DistributedDataParallel(Autoencoder())
        self.optimizer = torch.optim.NAdam(self.model.parameters(), lr=0.015)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, step_size=2, gamma=0.5)
        own_rows = torch.cat([load_part(part) for part in range(4) if part % world == rank])
        self.loader = DataLoader(own_rows, batch_size=16 // world, shuffle=True)
        self.held_out = load_part(seed=100, rows=24).chunk(world)[rank]
        self.steps = 0

    def train_epoch(self):
        self.model.train()
        for readings in self.loader:
            rebuilt, divergence = self.model(readings)
            divergence_weight = 0.3 * min(1.0, self.steps / 20)
            loss = F.mse_loss(rebuilt, readings) + divergence_weight * divergence.mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.steps += 1
        self.scheduler.step()

    @torch.no_grad()
    def held_out_error(self):
        self.model.eval()
        error = F.l1_loss(self.model(self.held_out)[0], self.held_out)
        dist.all_reduce(error)
        return error.item() / world


experiment = Experiment()
history = []
for epoch in range(4):
    experiment.train_epoch()
    history.append({"epoch": epoch, "val_error": experiment.held_out_error()})

if rank == 0:
    with Path("metrics.csv").open("w", newline="") as metrics:
        writer = csv.DictWriter(metrics, ["epoch", "val_error"])
        writer.writeheader()
        writer.writerows(history)
    torch.save(experiment.model.module.state_dict(), "final.pt")
dist.destroy_process_group()
