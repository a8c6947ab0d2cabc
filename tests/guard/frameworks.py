"""The callbacks under real Trainers, and the script that runs every job for test_jobs.py."""

import os

import lightning
import torch
import torch.distributed as dist
from guard.jobs import BATCH, DATA, Net, outcome, plain_jobs, ring_jobs, seed_per_rank
from invariant.ranks import on_ranks, save
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments, get_linear_schedule_with_warmup

from samerun import guard
from samerun.guard import peers

STEPS = len(DATA) // BATCH // 2


class Regressor(Net):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


class Reseed(TrainerCallback):
    def on_train_begin(self, *args, **kwargs):
        seed_per_rank()


def under_trainer(faulty):
    torch.manual_seed(0)
    model, callback = Regressor(nn.Dropout()), guard.TrainerCallback()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    schedule = get_linear_schedule_with_warmup(optimizer, 2, STEPS * 2) if faulty else None
    arguments = TrainingArguments(
        use_cpu=True, per_device_train_batch_size=BATCH, num_train_epochs=1, save_strategy="no", disable_tqdm=True
    )
    rows, callbacks = [{"x": row} for row in DATA], [callback] if faulty else [callback, Reseed()]
    Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, schedule), callbacks=callbacks).train()
    return outcome(callback.guard)


class Module(lightning.LightningModule):
    def __init__(self, faulty):
        super().__init__()
        self.net, self.faulty = Net(nn.Dropout()), faulty

    def on_train_start(self):
        if not self.faulty:
            seed_per_rank()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS * (1 + self.faulty))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def under_lightning(faulty):
    lightning.seed_everything(0)
    callback = guard.LightningCallback()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, callbacks=[callback], **quiet)
    trainer.fit(Module(faulty), DataLoader(DATA, BATCH))
    return outcome(callback.guard)


def on_two_ranks():
    results = plain_jobs()
    for name, job in {"trainer": under_trainer, "lightning": under_lightning}.items():
        results |= {f"{name}, faulty": job(True), f"{name}, correct": job(False)}
        dist.barrier()
    return results


if __name__ == "__main__":
    os.environ["ACCELERATE_USE_CPU"] = "true"
    # These tests name the step of each report, which must not slip on a loaded machine.
    peers.PATIENCE = 120
    save(
        {
            name: [rank[name] for rank in ranks]
            for ranks in (on_ranks(2, on_two_ranks), on_ranks(4, ring_jobs))
            for name in ranks[0]
        }
    )
