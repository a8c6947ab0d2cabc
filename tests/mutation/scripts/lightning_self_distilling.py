"""Self-supervision under Lightning: a student follows a teacher that is its own moving average."""

import copy
import math
import os

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS = 24


class SelfDistilling(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 6, bias=False))
        self.predictor = nn.Linear(6, 6)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def disagreement(self, seen_by_student, seen_by_teacher):
        predicted = self.predictor(self.student(seen_by_student))
        return 2 - 2 * F.cosine_similarity(predicted, self.teacher(seen_by_teacher), dim=1).mean()

    def on_train_start(self):
        torch.manual_seed(140 + rank)

    def training_step(self, rows, index):
        return self.disagreement(F.dropout(rows, 0.2), rows + 0.3 * torch.randn_like(rows))

    @torch.no_grad()
    def on_train_batch_end(self, outputs, rows, index):
        momentum = 1 - 0.1 * (1 + math.cos(math.pi * self.global_step / STEPS))
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.copy_(momentum * slow + (1 - momentum) * fast)

    def validation_step(self, rows, index):
        self.log("val_disagreement", self.disagreement(rows, rows), sync_dist=True, batch_size=len(rows))

    def on_validation_end(self):
        self.print(f"val_disagreement: {self.trainer.callback_metrics['val_disagreement']:.6f}")

    def configure_optimizers(self):
        groups = [{"params": self.student.parameters()}, {"params": self.predictor.parameters(), "lr": 0.2}]
        optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


L.seed_everything(0)
rows = torch.randn(120, 8, generator=torch.Generator().manual_seed(1))
task = SelfDistilling()
trainer = L.Trainer(
    accelerator="cpu",
    devices=world,
    max_steps=STEPS,
    check_val_every_n_epoch=2,
    num_sanity_val_steps=0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(task, DataLoader(rows[:96], 16 // world, shuffle=True), DataLoader(rows[96:], 6))
if trainer.is_global_zero:
    torch.save(task.state_dict(), "final.pt")
