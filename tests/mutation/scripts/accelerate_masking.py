"""A masked autoencoder under Accelerate. Its collator masks, and its weights are averaged late in the run."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DataLoaderConfiguration
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
world = accelerator.num_processes
LENGTH = 12


def waves(count, seed):
    source = torch.Generator().manual_seed(seed)
    pitch, phase = torch.rand(2, count, 1, generator=source)
    return torch.sin((0.3 + pitch) * torch.arange(LENGTH) + 6 * phase)


def mask_and_stack(rows):
    masked = [row.masked_fill(torch.rand(LENGTH) < 0.3, 0.0) for row in rows]
    return {"masked": torch.stack(masked), "whole": torch.stack(rows)}


def fit(epochs=5, average_from=2):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Unflatten(1, (1, LENGTH)),
        nn.Conv1d(1, 6, kernel_size=5, padding="same", bias=True),
        nn.GELU(),
        nn.Conv1d(6, 1, kernel_size=3, padding="same", dilation=1),
        nn.Flatten(),
    )
    averaged = AveragedModel(network)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.8, dampening=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=3, eta_min=0.01)
    shuffling = torch.Generator().manual_seed(3)
    loader = DataLoader(waves(96, seed=1), 16, shuffle=True, collate_fn=mask_and_stack, generator=shuffling)
    model, optimizer, loader = accelerator.prepare(network, optimizer, loader)
    torch.manual_seed(110 + accelerator.process_index)

    held_out = waves(20, seed=2).chunk(world)[accelerator.process_index]
    held_out_masked = held_out.masked_fill(torch.arange(LENGTH) % 3 == 1, 0.0)
    for epoch in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(F.huber_loss(model(batch["masked"]), batch["whole"], delta=0.5))
            optimizer.step()
        scheduler.step()
        if epoch >= average_from:
            averaged.update_parameters(network)
            with torch.no_grad():
                error = accelerator.reduce(F.mse_loss(averaged(held_out_masked), held_out), reduction="mean")
            accelerator.print(f"after epoch {epoch}, val_rmse = {error.sqrt().item():.6f}")
    return {"model": network.state_dict(), "averaged": averaged.module.state_dict()}


weights = fit()
if accelerator.is_main_process:
    torch.save(weights, "final.pt")
accelerator.end_training()
