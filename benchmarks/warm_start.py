"""CPU time of the runs that one check makes, from warm parents against cold starts.

python benchmarks/warm_start.py
"""

import os
import tempfile
import time
from pathlib import Path

from samerun._core.jobs import Job
from samerun._driver.launch import Launcher, script_command

SCRIPT = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(50):
    optimizer.zero_grad()
    model(torch.randn(16, 32)).square().mean().backward()
    optimizer.step()
dist.barrier()
"""
PROCESSES = (1, 2, 1, 1, 2)


def cpu_seconds(folder: Path, *, warm: bool) -> float:
    before = os.times()
    with Launcher(warm=warm) as launcher:
        for n in PROCESSES:
            running = launcher.start(script_command([str(folder / "train.py")], n), Job(), logs=folder)
            while not running.done():
                time.sleep(0.05)
            if any(running.exit_codes()):
                raise SystemExit(running.output(0))
    return sum(os.times()[:4]) - sum(before[:4])


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        Path(name, "train.py").write_text(SCRIPT)
        cold, warm = cpu_seconds(Path(name), warm=False), cpu_seconds(Path(name), warm=True)
    print(f"runs of {PROCESSES} processes: cold {cold:.1f} s, warm {warm:.1f} s, ratio {warm / cold:.2f}")


if __name__ == "__main__":
    main()
