"""Pretrained distilgpt2 in bfloat16 with peft's LoRA, unshrunk: the verdict, and the most disk that the check took.

It needs peft, which `make bench-large` installs.
"""

import contextlib
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from common import samerun
from transformers import AutoModelForCausalLM

MODEL = "distilbert/distilgpt2"
SCRIPT = f"""
import torch, torch.distributed as dist, torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM

dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(dist.get_rank())
source = torch.Generator().manual_seed(0)
lengths = torch.randint(4, 13, (24,), generator=source)
texts = [torch.randint(300, 5000, (length,), generator=source) for length in lengths]
pad = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
loader = DataLoader(texts, 4 // world, sampler=DistributedSampler(texts), collate_fn=pad)
model = AutoModelForCausalLM.from_pretrained("{MODEL}", dtype=torch.bfloat16)
model = get_peft_model(model, LoraConfig(r=8, lora_dropout=0.05, fan_in_fan_out=True)).train()
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)
for labels in loader:
    logits, targets = model(labels.clamp(min=0)).logits[:, :-1].float(), labels[:, 1:]
    tokens = (targets >= 0).sum()
    dist.all_reduce(tokens)
    (F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") * world / tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


size = 2 * AutoModelForCausalLM.from_pretrained(MODEL).num_parameters()
with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
    folder, most = Path(temporary), 0
    (folder / "train.py").write_text(SCRIPT)
    checking = pool.submit(
        samerun, ["check", "--scratch", scratch, "--json", "result.json", "-n", "2", "train.py"], folder
    )
    while not wait([checking], 0.2).done:
        most = max(most, bytes_in(Path(scratch)))
    print(checking.result().output * ("-v" in sys.argv), end="")
    result = json.loads((folder / "result.json").read_text())
    print(f"{result['verdict']}: {result['checks'][0]['reason']}")
    print(f"scratch {most / 1e6:.1f} MB, for a model of {size / 1e6:.0f} MB in bfloat16: ratio {most / size:.3f}")
