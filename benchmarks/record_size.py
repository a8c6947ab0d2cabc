"""The size of one rank's record: for a default check that reaches its limit, and for 100,000 steps."""

import tempfile
from pathlib import Path

from common import ENV, plainly, samerun

from samerun._core.jobs import Job, Recording, environment

SCRIPT = """
import os, sys, torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.distributed.init_process_group("gloo")
data = TensorDataset(torch.randn(8000, 8), torch.randn(8000, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, 8 // int(os.environ["WORLD_SIZE"]), sampler=sampler)
model = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
model = torch.nn.parallel.DistributedDataParallel(model) if int(os.environ["WORLD_SIZE"]) > 1 else model
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(int(sys.argv[1])):
    sampler.set_epoch(epoch)
    for x, y in loader:
        (model(x) - y).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def largest(folder: Path) -> str:
    return f"{max(path.stat().st_size for path in folder.rglob('*.samerun')) / 1e6:.2f} MB"


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    (folder / "train.py").write_text(SCRIPT)
    samerun(["check", "--no-replay", "--keep", "checked", "-n", "2", "train.py", "4"], folder)
    print("a default check:", largest(folder / "checked"))
    plainly(["train.py", "100"], 1, folder, environment(Job(recording=Recording(str(folder / "long"))), ENV))
    print("100,000 steps:", largest(folder / "long"))
