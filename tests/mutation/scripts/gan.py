"""A GAN with two optimizers, a moving average of its generator, and instance noise that fades."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
LATENT, EPOCHS = 4, 3

source = torch.Generator().manual_seed(1)
angles = 6.28 * torch.rand(128, generator=source)
ring = 1.5 * torch.stack([angles.cos(), angles.sin()], dim=1)
fixed_latents = torch.randn(32, LATENT, generator=source)

torch.manual_seed(0)
painter = nn.Sequential(nn.Linear(LATENT, 16), nn.GELU(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
averaged_painter = copy.deepcopy(painter).requires_grad_(False)
parallel_painter, parallel_critic = DistributedDataParallel(painter), DistributedDataParallel(critic)
torch.manual_seed(30 + rank)

painter_optimizer = torch.optim.Adam(painter.parameters(), lr=0.004, betas=(0.5, 0.99))
critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.008, betas=(0.5, 0.99))
sampler = DistributedSampler(ring, shuffle=True)
loader = DataLoader(ring, 16 // world, sampler=sampler)

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    blur = 0.2 * 0.5**epoch
    for real in loader:
        fake = parallel_painter(torch.randn(len(real), LATENT))

        real_scores = parallel_critic(real + blur * torch.randn_like(real))
        fake_scores = parallel_critic(fake.detach())
        critic_loss = F.softplus(-real_scores).mean() + F.softplus(fake_scores).mean()
        critic_optimizer.zero_grad()
        (critic_loss + 0.01 * real_scores.square().mean()).backward()
        critic_optimizer.step()

        critic.requires_grad_(False)
        painter_optimizer.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        painter_optimizer.step()
        critic.requires_grad_(True)

        with torch.no_grad():
            for averaged, live in zip(averaged_painter.parameters(), painter.parameters(), strict=True):
                averaged.mul_(0.9).add_(live, alpha=0.1)
    if rank == 0:
        distance = torch.cdist(averaged_painter(fixed_latents), ring).amin(dim=1).mean()
        print(f"[{epoch + 1}/{EPOCHS}] critic {critic_loss.item():.3f} | eval_distance {distance.item():.6f}")

if rank == 0:
    networks = {"painter": painter, "critic": critic, "averaged": averaged_painter}
    torch.save({name: network.state_dict() for name, network in networks.items()}, "final.pt")
dist.destroy_process_group()
