"""The same mechanism under Accelerate, Trainer and Lightning."""

import pytest
from verdicts import assert_names, assert_same, marked_line

DATA = """
import os, tempfile, torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
rows = [{"x": x, "labels": (x[0] > 0).long()} for x in torch.randn(141, 4)]
rows, held_out = rows[:96], rows[96:]
class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows)
class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 2))
    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}
"""
ACCELERATE = """
from accelerate import Accelerator, utils
accelerator = Accelerator(gradient_accumulation_steps=4 // world)
utils.set_seed(0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, {length})
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, DataLoader({data}, 4), scheduler)
for epoch in range(3):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
"""
TRAINER = """
from transformers import Trainer, TrainingArguments
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=4, gradient_accumulation_steps=4 // world, max_steps=12, seed={seed},
        eval_strategy="steps", eval_steps=6, save_strategy="no")
    Trainer(Net(), arguments, train_dataset={data}, eval_dataset=held_out).train()
"""
LIGHTNING = """
import lightning as L
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net({dropout})
    def training_step(self, batch, _):
        loss = self.net(**batch)["loss"]
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss
    def validation_step(self, batch, _):
        self.log("held_out", self.net(**batch)["loss"], sync_dist={sync})
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
L.seed_everything(1)
trainer = L.Trainer(
    accelerator="cpu", devices=world, max_epochs=2, accumulate_grad_batches=4 // world, gradient_clip_val=0.1,
    callbacks=[L.pytorch.callbacks.EarlyStopping("held_out"), L.pytorch.callbacks.ModelCheckpoint(monitor="held_out")])
trainer.fit(Task(), DataLoader(rows, 4, shuffle=True), DataLoader(held_out[:40], 8))
"""


@pytest.mark.parametrize(
    "source",
    [
        ACCELERATE.format(data="rows", length="18 * world"),
        ACCELERATE.format(data="Stream()", length="18 * world"),
        TRAINER.format(data="rows", seed=1),
        TRAINER.format(data="Stream()", seed=1),
        LIGHTNING.format(dropout=0, sync=True),
    ],
    ids=["accelerate", "accelerate dispatching", "trainer", "trainer dispatching", "lightning"],
)
def test_a_correct_script_with_other_accumulation_on_each_side_is_proved(check_script, source):
    assert_same(check_script(DATA + source))


WARMING_UP = ACCELERATE.format(data="rows", length="6, 18 * world").replace(
    "torch.optim.lr_scheduler.CosineAnnealingLR", "__import__('transformers').get_cosine_schedule_with_warmup"
)


@pytest.mark.parametrize(
    ("source", "code", "at", "advice"),
    [
        (ACCELERATE.format(data="rows", length=18), "schedule-pace", "CosineAnnealingLR", "prepared scheduler"),
        (WARMING_UP, "schedule-pace", "get_cosine", "only its warm-up by 2"),
        (WARMING_UP.replace("6, 18", "2 + 18 * (world - 1), 18"), "warmup-share", "get_cosine", "use 2 (4 of its own"),
        (TRAINER.format(data="rows", seed="1 + rank"), "split-mismatch", "Trainer(", "data_seed"),
        (LIGHTNING.format(dropout=0, sync=False), "partial-evaluation", "self.log(", "sync_dist"),
        (LIGHTNING.format(dropout=0.3, sync=True), "shared-noise", "seed_everything", "on_train_start"),
    ],
    ids=["pace", "warm-up", "another warm-up", "split", "evaluation", "noise"],
)
def test_the_fix_is_worded_for_the_framework(check_script, source, code, at, advice):
    assert advice in assert_names(check_script(DATA + source, replay=False), code, at).fix


IN_A_LIBRARY = """
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments
sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
model = BertForMaskedLM(BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
arguments = TrainingArguments("out", per_device_train_batch_size=8, max_steps=3, save_strategy="no", report_to=[])
rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (48, 6))]
Trainer(model, arguments, train_dataset=rows).train()
"""


def test_no_fix_asks_for_an_edit_inside_a_library(check_script):
    findings = {finding.code: finding for finding in check_script(DATA + IN_A_LIBRARY).findings}
    assert "TrainingArguments(" in marked_line(findings["global-batch-changed"])
    assert "average_tokens_across_devices=False" in findings["gradient-scale"].fix
