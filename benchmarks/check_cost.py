"""A whole `check -n 2`, proof included, against running its two sides plainly once."""

import tempfile
from pathlib import Path

from common import plainly, samerun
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

for name, source in (("plain PyTorch", program()), ("Trainer", TRAINER)):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "train.py").write_text(source)
        sides = [plainly(["train.py"], processes, folder) for processes in (1, 2)]
        check = samerun(["check", "-n", "2", "train.py"], folder)
        assert "\nsame:" in check.output, check.output
        plain = sum(side.cpu_seconds for side in sides)
        extra = check.peak_megabytes - max(side.peak_megabytes for side in sides)
        print(
            f"{name}: check {check.cpu_seconds:.1f} CPU s, plain {plain:.1f} CPU s, "
            f"ratio {check.cpu_seconds / plain:.2f}; largest process {extra:+.0f} MB"
        )
