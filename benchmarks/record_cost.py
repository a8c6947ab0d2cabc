"""The CPU time of a step under `record`, against a plain one, and the probe's memory."""

import re
import tempfile
from pathlib import Path

from common import ENV, plainly

from samerun.inject.job import environment

SCRIPT = """
import sys, time, torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
if sys.argv[1] == "distilgpt2":
    from transformers import AutoModelForCausalLM
    model, steps, warm_up = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), 8, 2
    loader = DataLoader(TensorDataset(torch.randint(50_000, (2 * steps, 64))), 2)
    loss_of = lambda x: model(x, labels=x).loss
else:
    steps, warm_up = 20_000, 2
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    loader = DataLoader(TensorDataset(torch.randn(32 * steps, 32)), 32, shuffle=True)
    loss_of = lambda x: model(x).square().mean()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step, (x,) in enumerate(loader):
    if step == warm_up:
        start = time.process_time()
    loss_of(x).backward()
    optimizer.step()
    optimizer.zero_grad()
print("ms a step:", 1000 * (time.process_time() - start) / (steps - warm_up))
"""

for model in ("tiny MLP", "distilgpt2"):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "train.py").write_text(SCRIPT)
        probed = environment({"samerun.probe": {"folder": str(folder / "record")}}, ENV)
        costs = [plainly(["train.py", model], 1, folder, env) for env in (ENV, probed)]
        plain, recorded = (float(re.findall(r"ms a step: (\S+)", cost.output)[0]) for cost in costs)
        extra = costs[1].peak_megabytes - costs[0].peak_megabytes
        print(f"{model}: {recorded:.3g} ms a step against {plain:.3g}, ratio {recorded / plain:.3f}; {extra:+.0f} MB")
