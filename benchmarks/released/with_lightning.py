"""Trains a regressor with Lightning, and validates it three quarters of the way through each epoch."""

import argparse

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--micro-batches", type=int, default=1)
options = parser.parse_args()


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))

    def training_step(self, batch, number):
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, number):
        self.log("error", nn.functional.l1_loss(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def points(count):
    inputs = torch.randn(count, 4)
    return TensorDataset(inputs, inputs[:, :2] * inputs[:, 2:])


pl.seed_everything(4)
model = Regressor()
training = DataLoader(points(80), batch_size=16 // options.micro_batches, shuffle=True)
validation = DataLoader(points(32), batch_size=16)
trainer = pl.Trainer(
    accelerator="cpu",
    max_epochs=3,
    accumulate_grad_batches=options.micro_batches,
    val_check_interval=0.75,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, training, validation)
torch.save(model.state_dict(), "weights.pt")
