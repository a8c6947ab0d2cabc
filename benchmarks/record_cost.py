"""The CPU time of a step under `record`, against a plain one, and the recorder's memory.

The two processes take turns, so that a machine whose speed drifts slows both alike. Both keep the memory that they
free: page faults are otherwise a quarter of a distilgpt2 step, and vary by more than the recorder costs.

With `--device cuda` the time is that until the GPU has finished, and the large model is one with random weights.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ENV, peak_megabytes

from samerun._core.jobs import Job, Recording, environment

STEADY = {**ENV, "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}
SCRIPT = """
import itertools, sys, time, torch
from torch.utils.data import DataLoader, TensorDataset

device = sys.argv[2]
def now():
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()

torch.manual_seed(0)
if sys.argv[1] == "distilgpt2":
    from transformers import AutoModelForCausalLM
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    loader = DataLoader(TensorDataset(torch.randint(50_000, (400, 64))), 4)
    loss_of = lambda x: model(x, labels=x).loss
elif sys.argv[1] == "6-layer transformer":
    layers = (torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(6))
    model = torch.nn.Sequential(torch.nn.Embedding(50_000, 768), *layers)
    loader = DataLoader(TensorDataset(torch.randint(50_000, (6500, 128))), 16)
    loss_of = lambda x: model(x)[..., 0].square().mean()
else:
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1))
    loader = DataLoader(TensorDataset(torch.randn(700_000, 32)), 32, shuffle=True)
    loss_of = lambda x: model(x).square().mean()
model.to(device)
if sys.argv[1].endswith("DDP"):
    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
batches = iter(loader)
for steps in sys.stdin:
    start = now()
    for (x,) in itertools.islice(batches, int(steps)):
        loss_of(x.to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(now() - start, flush=True)
"""


def take_turn(process: subprocess.Popen[str], steps: int) -> float:
    print(steps, file=process.stdin, flush=True)
    return float(process.stdout.readline())


# The model, the turns, and the steps in each.
RUNS = {
    "cpu": (("tiny MLP", 200, 100), ("tiny MLP under DDP", 200, 100), ("distilgpt2", 40, 1)),
    "cuda": (("tiny MLP", 40, 100), ("tiny MLP under DDP", 40, 100), ("6-layer transformer", 40, 5)),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", choices=RUNS)
device = parser.parse_args().device
for model, turns, steps in RUNS[device]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "train.py").write_text(SCRIPT)
        recorded = environment(Job(recording=Recording(str(folder / "record"))), STEADY)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        sides = [
            subprocess.Popen([sys.executable, "train.py", model, device], cwd=folder, env=e, **pipes)
            for e in (STEADY, recorded)
        ]
        for side in sides:
            take_turn(side, 2)
        times = [[take_turn(side, steps) for side in sides] for _ in range(turns)]
        plain, recorded = (1000 * sum(column) / (turns * steps) for column in zip(*times, strict=True))
        extra = peak_megabytes(sides[1].pid) - peak_megabytes(sides[0].pid)
        for side in sides:
            side.communicate()
        error = 1000 * statistics.stdev(own - theirs for theirs, own in times) / turns**0.5 / steps / plain
        print(
            f"{model}: {recorded:.4g} ms a step against {plain:.4g}, ratio {recorded / plain:.3f} "
            f"(standard error {error:.3f}); {extra:+.0f} MB"
        )
