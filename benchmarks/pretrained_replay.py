"""The replay on pretrained distilgpt2, 1 x 8 against 2 x 4: its verdicts, and its peak memory against a plain run's."""

import json
import tempfile
from pathlib import Path

from common import plainly, samerun

SCRIPT = """
import sys, torch, torch.distributed as dist, torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM

dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(dist.get_rank())
source = torch.Generator().manual_seed(0)
lengths = torch.randint(4, 17, (24,), generator=source)
texts = [torch.randint(300, 5000, (length,), generator=source) for length in lengths]
pad = lambda rows: torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
loader = DataLoader(texts, 8 // world, sampler=DistributedSampler(texts), collate_fn=pad)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
for labels in loader:
    logits, targets = model(labels.clamp(min=0)).logits[:, :-1], labels[:, 1:]
    tokens = (targets >= 0).sum()
    if sys.argv[1] == "correct":
        dist.all_reduce(tokens)
        tokens = tokens / world
    (F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum") / tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
"""

with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    (folder / "train.py").write_text(SCRIPT)
    plain = plainly(["train.py", "correct"], 1, folder).peak_megabytes
    for variant in ("correct", "wrong"):
        cost = samerun(["check", "--json", "result.json", "-n", "2", "train.py", variant], folder)
        result = json.loads((folder / "result.json").read_text())
        print(
            f"{variant} weighting: {result['verdict']} {[finding['code'] for finding in result['findings']]}; "
            f"{result['checks'][0]['reason']}\n  peak {cost.peak_megabytes:.0f} MB against {plain:.0f} MB, "
            f"ratio {cost.peak_megabytes / plain:.2f}",
            flush=True,
        )
