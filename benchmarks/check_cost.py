"""A whole check of 1 against 2 processes, proof included, against running its two sides plainly once."""

import shlex
import sys
import tempfile
from pathlib import Path

from common import ENV, measure, plainly, samerun
from programs import program

TRAINER = """
import os, tempfile, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 24))]
shape = dict(vocab_size=64, n_positions=24, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(GPT2Config(**shape, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
with tempfile.TemporaryDirectory() as folder:
    batch = 16 // int(os.environ["WORLD_SIZE"])
    arguments = TrainingArguments(folder, per_device_train_batch_size=batch, num_train_epochs=2, save_strategy="no")
    Trainer(model, arguments, train_dataset=rows).train()
"""
LIGHTNING = """
import sys, lightning, torch
from torch.utils.data import DataLoader, TensorDataset

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 4))
    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

lightning.seed_everything(0)
devices = int(sys.argv[1])
train, held = (TensorDataset(torch.randn(size, 16), torch.randint(4, (size,))) for size in (512, 128))
trainer = lightning.Trainer(accelerator="cpu", devices=devices, max_epochs=2)
trainer.fit(Model(), DataLoader(train, 32 // devices, shuffle=True), DataLoader(held, 32 // devices))
"""

for name, source in (("plain PyTorch", program()), ("Trainer", TRAINER), ("Lightning, launching itself", LIGHTNING)):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "train.py").write_text(source)
        if source is LIGHTNING:
            commands = [[sys.executable, "train.py", devices] for devices in "12"]
            sides = [measure([(command, ENV)], folder) for command in commands]
            reference, candidate = map(shlex.join, commands)
            check = samerun(["check", "--reference", reference, "--candidate", candidate], folder)
        else:
            sides = [plainly(["train.py"], processes, folder) for processes in (1, 2)]
            check = samerun(["check", "-n", "2", "train.py"], folder)
        assert "\nsame:" in check.output, check.output
        plain = sum(side.cpu_seconds for side in sides)
        extra = check.peak_megabytes - max(side.peak_megabytes for side in sides)
        print(
            f"{name}: check {check.cpu_seconds:.1f} CPU s, plain {plain:.1f} CPU s, "
            f"ratio {check.cpu_seconds / plain:.2f}; largest process {extra:+.0f} MB"
        )
