"""A default `check -n 2` of a script with 2,000,000 steps, against the CPU time of running both sides plainly.

python benchmarks/long_run.py [STEPS] [--counting]

The plain time is worked out from the training loops of a short run. With --counting, the script keeps a step
counter of its own, so every step goes through its loop.
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

from common import plainly, samerun

SCRIPT = """
import sys, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

steps, epochs, faulty, counting = int(sys.argv[1]), 20, "--faulty" in sys.argv, "--counting" in sys.argv
dist.init_process_group("gloo")
batch = 8 // dist.get_world_size()
torch.manual_seed(0)
x = torch.randn(steps // epochs * 8 + 256, 8)
data, held_out = (TensorDataset(rows, rows.sum(1, keepdim=True).sin()) for rows in (x[256:], x[:256]))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=batch, sampler=sampler)
checker = DataLoader(held_out, batch_size=64, sampler=DistributedSampler(held_out, shuffle=False))
layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
total = epochs * (len(data) // batch if faulty else len(loader))
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: 1 - tick / total)
done, began = 0, time.process_time()
for epoch in range(epochs):
    sampler.set_epoch(0 if faulty else epoch)
    model.train()
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        scheduler.step()
        done = done + counting
    model.eval()
    with torch.no_grad():
        error = sum((model(x) - y).square().sum() for x, y in checker)
    if not faulty:
        dist.all_reduce(error)
print(f"loop seconds {time.process_time() - began} ")
"""
SHORT_RUN = 1000


def main() -> None:
    flags = [word for word in sys.argv[1:] if word.startswith("--")]
    steps = next((int(word) for word in sys.argv[1:] if word.isdigit()), 2_000_000)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(SCRIPT)
        output = "".join(plainly(["train.py", str(SHORT_RUN)], processes, folder).output for processes in (1, 2))
        plain = sum(map(float, re.findall(r"loop seconds ([0-9.]+)", output))) * steps / SHORT_RUN
        for twin in ("faulty", "correct"):
            began = time.monotonic()
            own = ["--json", f"{twin}.json", "--keep", twin]
            cost = samerun(["check", "-n", "2", *own, "train.py", str(steps), f"--{twin}", *flags], folder)
            if not (folder / f"{twin}.json").exists():
                raise SystemExit(cost.output)
            result = json.loads((folder / f"{twin}.json").read_text())
            largest = max(file.stat().st_size for file in (folder / twin).rglob("*.samerun"))
            print(
                f"{twin}, {steps:,} steps: {result['verdict']} {[finding['code'] for finding in result['findings']]} "
                f"in {time.monotonic() - began:.0f} s; {cost.cpu_seconds:.0f} CPU s, {cost.cpu_seconds / plain:.4f} "
                f"times the plain runs; largest record {largest / 1e6:.2f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
