"""CPU time of imports, reads and training inside the sandbox, against the same work outside it.

python benchmarks/sandbox_cost.py
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from samerun.inject.job import environment

WORK = """
import json, time
seconds = {}

def measure(name, work, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    seconds[name] = min(times)

def read():
    for index in range(1000):
        with open(f"data/{index}", "rb") as file:
            file.read()

def train():
    for step in range(200):
        optimizer.zero_grad()
        model(torch.randn(16, 32)).square().mean().backward()
        optimizer.step()

open("train.log", "w").close()
measure("import torch", lambda: __import__("torch"), 1)
import torch
model = torch.nn.Linear(32, 1)
optimizer = torch.optim.AdamW(model.parameters())
measure("read 1,000 files of 100 kB", read, 5)
measure("200 steps of a tiny model", train, 5)
print(json.dumps(seconds))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "project/data")
        data.mkdir(parents=True)
        for index in range(1000):
            (data / str(index)).write_bytes(bytes(100_000))
        base = {**os.environ, "OMP_NUM_THREADS": "1"}
        plain, inside = (
            json.loads(subprocess.check_output([sys.executable, "-c", WORK], cwd=data.parent, env=env))
            for env in (base, environment({"samerun.sandbox": {"overlay": f"{name}/overlay"}}, base))
        )
    for work, seconds in plain.items():
        print(f"{work}: plain {seconds:.3f} s, sandbox {inside[work]:.3f} s, ratio {inside[work] / seconds:.2f}")


if __name__ == "__main__":
    main()
