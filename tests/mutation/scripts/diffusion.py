"""A conditional diffusion model: a time, a noise and a dropped label for each sample, and an average in a dict."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
TIMES, CLASSES, EPOCHS = 20, 3, 4


def blobs(count, seed):
    source = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=source)
    return 0.3 * torch.randn(count, 4, generator=source) + F.one_hot(labels, 4), labels


class Denoiser(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.register_buffer("signal", torch.cumprod(1 - torch.linspace(0.01, 0.3, TIMES), dim=0))
        self.register_buffer("frequencies", torch.exp(-0.6 * torch.arange(width)), persistent=False)
        self.labels = nn.Embedding(CLASSES + 1, width)
        self.enter = nn.Linear(4, width)
        self.leave = nn.Sequential(nn.SiLU(), nn.Linear(width, 4))

    def forward(self, clean, labels, times, noise):
        signal = self.signal[times].unsqueeze(1)
        noisy = signal.sqrt() * clean + (1 - signal).sqrt() * noise
        return self.leave(self.enter(noisy) + self.labels(labels) + torch.sin(times.unsqueeze(1) * self.frequencies))


torch.manual_seed(0)
denoiser = Denoiser()
model = nn.parallel.DistributedDataParallel(denoiser)
shadow = {name: parameter.detach().clone() for name, parameter in denoiser.named_parameters()}
torch.manual_seed(40 + rank)

training = TensorDataset(*blobs(112, seed=1))
held_out, held_out_labels = blobs(40, seed=2)
held_out_noise = torch.randn(held_out.shape, generator=torch.Generator().manual_seed(3))
held_out_inputs = held_out, held_out_labels, torch.arange(len(held_out)) % TIMES, held_out_noise
sampler = DistributedSampler(training)
loader = DataLoader(training, batch_size=16 // world, sampler=sampler)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader), eta_min=0.002)

updates = 0
for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for clean, labels in loader:
        times, noise = torch.randint(0, TIMES, (len(clean),)), torch.randn_like(clean)
        labels = torch.where(torch.rand(len(clean)) < 0.15, CLASSES, labels)
        errors = (model(clean, labels, times, noise) - noise).pow(2).mean(dim=1)
        ratio = denoiser.signal[times] / (1 - denoiser.signal[times])
        optimizer.zero_grad()
        (errors * ratio.clamp(max=5.0) / ratio).mean().backward()
        optimizer.step()
        scheduler.step()
        updates += 1
        decay = min(0.7, (1 + updates) / (10 + updates))
        for name, parameter in denoiser.named_parameters():
            shadow[name].lerp_(parameter.detach(), 1 - decay)
    if rank == 0:
        with torch.no_grad():
            predicted = torch.func.functional_call(denoiser, shadow, held_out_inputs)
        print("epoch", epoch, "val_mse", F.mse_loss(predicted, held_out_noise).item())

if rank == 0:
    torch.save({"model": denoiser.state_dict(), "shadow": shadow}, "final.pt")
dist.destroy_process_group()
