import os

import torch
from lightning import LightningModule, Trainer, seed_everything
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
seed = 3


class Drawing(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(())])


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.mean, self.seen = torch.nn.Linear(2, 1), MeanMetric(), []

    def on_train_start(self):
        torch.manual_seed(seed * self.trainer.world_size + self.global_rank)

    def training_step(self, rows):
        self.seen.append(self.all_gather(torch.cat([rows, torch.rand(len(rows), 1)], 1)).flatten(0, 1))
        return self.layer(rows).mean()

    def validation_step(self, rows):
        self.log("index", rows[:, 0].mean(), sync_dist=True)
        self.mean.update(rows[:, 0].square())
        self.log("square", self.mean)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


seed_everything(seed, workers=True)
model, trainer = Model(), Trainer(devices=2, strategy="ddp", max_epochs=1, use_distributed_sampler=True, **QUIET)
trainer.fit(model, DataLoader(Drawing(), 2, num_workers=1), DataLoader(Drawing(), 2))
indices, augmentation, noise = torch.cat(model.seen).T
assert sorted(indices.tolist()) == list(range(8)) and len(augmentation.unique()) == len(noise.unique()) == 8
assert trainer.callback_metrics["index"] == 3.5

rows = DataLoader(Drawing(), 1, sampler=range(trainer.global_rank, 7, 2))
trainer = Trainer(devices=2, strategy="ddp", use_distributed_sampler=False, **QUIET)
trainer.validate(Model(), rows, verbose=False)
assert trainer.callback_metrics["square"] == 13

# It only takes effect on GPUs, so the conversion is made here as `fit` would make it.
converted = Trainer(sync_batchnorm=True)._accelerator_connector._layer_sync.apply(torch.nn.BatchNorm1d(2))
assert type(converted) is torch.nn.SyncBatchNorm
torch.distributed.barrier()
os._exit(0)
