"""CPU time of starting, imports, reads and training at each level of the sandbox, against the same work outside it.

python benchmarks/sandbox_cost.py
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from samerun._agent.sandbox.confinement import CHOICE, levels
from samerun._core.jobs import Job, Sandbox, environment
from samerun._driver.launch import overlays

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
STARTS = 10


def run(source: str, project: Path, level: str | None) -> str:
    overlay, env = project.with_name("overlay"), {**os.environ, "OMP_NUM_THREADS": "1"}
    if level:
        env = environment(Job(sandbox=Sandbox(str(overlay))), {**env, CHOICE: level})
    try:
        return subprocess.check_output([sys.executable, "-c", source], cwd=project, env=env, text=True)
    finally:
        overlays.discard(overlay)


def measure(project: Path, level: str | None) -> dict[str, float]:
    before = sum(os.times()[:4])
    for _ in range(STARTS):
        run("pass", project, level)
    start = (sum(os.times()[:4]) - before) / STARTS
    return {"start and clear a run": start, **json.loads(run(WORK, project, level))}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "project/data")
        data.mkdir(parents=True)
        for index in range(1000):
            (data / str(index)).write_bytes(bytes(100_000))
        plain = measure(data.parent, None)
        for level in (level.value for level in levels({})):
            try:
                inside = measure(data.parent, level)
            except subprocess.CalledProcessError:
                continue  # It has said that this machine does not offer the level.
            for work, seconds in plain.items():
                ratio = inside[work] / seconds
                print(f"{level}, {work}: plain {seconds:.3f} s, inside {inside[work]:.3f} s, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
