"""A classifier under transformers' Trainer, with metrics of its own and a callback."""

import os

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def examples(count, seed):
    features = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return [{"features": row.clamp(-1.5, 1.5), "labels": row[:3].argmax()} for row in features]


class Classifier(nn.Module):
    def __init__(self, hidden=16, dropout=0.1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Dropout(dropout))
        self.head = nn.Linear(hidden, 3, bias=True)
        self.logit_scale = 1.5

    def forward(self, features, labels):
        logits = self.logit_scale * self.head(self.body(features))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


class NoiseByRank(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        torch.manual_seed(120 + rank)


def metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=8 // world,
    per_device_eval_batch_size=8,
    gradient_accumulation_steps=2,
    num_train_epochs=3,
    learning_rate=0.02,
    weight_decay=0.05,
    adam_beta2=0.98,
    max_grad_norm=0.9,
    warmup_steps=4,
    lr_scheduler_type="cosine",
    eval_strategy="epoch",
    logging_steps=6,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
    seed=1,
    data_seed=2,
)
torch.manual_seed(0)
model = Classifier()
trainer = Trainer(
    model,
    arguments,
    train_dataset=examples(112, seed=3),
    eval_dataset=examples(32, seed=4),
    compute_metrics=metrics,
    callbacks=[NoiseByRank()],
)
trainer.train()
if trainer.is_world_process_zero():
    torch.save(model.state_dict(), "final.pt")
