"""A forecaster under Lightning, with a data module, accumulation, clipping and a CSV logger."""

import os

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, Dataset

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
HISTORY = 6


class Windows(Dataset):
    def __init__(self, count, jitter, seed):
        days = torch.arange(count + HISTORY)
        weather = torch.randn(len(days), generator=torch.Generator().manual_seed(seed))
        self.series = 10 + 4 * torch.sin(0.9 * days) + weather
        self.jitter = jitter

    def __len__(self):
        return len(self.series) - HISTORY

    def __getitem__(self, day):
        window = (self.series[day : day + HISTORY + 1] - 10.0) / 3.0
        past = window[:-1]
        return past + 0.1 * torch.randn_like(past) if self.jitter else past, window[-1:]


class Demand(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Windows(112, jitter=True, seed=1), batch_size=8 // world, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Windows(24, jitter=False, seed=2), batch_size=6)


class Forecaster(L.LightningModule):
    def __init__(self, hidden=12, rate=0.02):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(HISTORY, hidden), nn.SiLU(), nn.Dropout(0.1), nn.Linear(hidden, 1))

    def on_train_start(self):
        torch.manual_seed(130 + rank)

    def training_step(self, batch, index):
        past, future = batch
        forecast = self.layers(past)
        loss = F.mse_loss(forecast, future)
        if self.current_epoch >= 2:
            loss = loss + 0.5 * F.softplus(future - forecast).mean()
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        past, future = batch
        self.log("val_mae", 3.0 * F.l1_loss(self.layers(past), future), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=8, gamma=0.6)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


L.seed_everything(0)
forecaster = Forecaster()
trainer = L.Trainer(
    accelerator="cpu",
    devices=world,
    max_epochs=3,
    accumulate_grad_batches=2,
    gradient_clip_val=0.5,
    logger=CSVLogger("logs"),
    log_every_n_steps=5,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(forecaster, datamodule=Demand())
if trainer.is_global_zero:
    torch.save(forecaster.state_dict(), "final.pt")
