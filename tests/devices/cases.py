"""Scripts that only a second device can get wrong. Each takes the device's name as its first argument."""

import textwrap
from pathlib import Path

import pytest
import torch
from programs import lines, program


class Image(torch.Tensor):
    """A subclass as torchvision has them."""


def on_gpus(count=1):
    return pytest.param(
        "cuda", marks=pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU")
    )


on_both = pytest.mark.parametrize("device", ["strict", on_gpus()])

IMPORT = f"""
if sys.argv[1] == "strict":
    sys.path.insert(0, {str(Path(__file__).parent)!r})
    import strict_device
device = sys.argv[1]
"""
SCRIPT = """
import sys
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import *
{register}
{set_up}
torch.manual_seed(0)
X, Y = torch.randn(56, 4, 8), torch.randint(3, (56,))
{loader}
{net}
net = net.to(device)
model = {model}
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for x, y in loader:
    optimizer.zero_grad()
{step}
    optimizer.step()
"""
ON_THE_DEVICE = "loader = DataLoader(TensorDataset(X.to(device), Y.to(device)), 8, shuffle=True)"
STREAM_ON_THE_DEVICE = """
class Stream(IterableDataset):
    def __iter__(self):
        return ((x, y.to(device)) for x, y in zip(X, Y))
loader = DataLoader(Stream(), 8)
"""
LAYERS = "nn.Conv1d(4, 8, 3), {}nn.Tanh(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(48, 3)"
WITH_DROPOUT = f"net = nn.Sequential({LAYERS.format('')})"
WITH_BATCH_NORM = f"net = nn.Sequential({LAYERS.format('nn.BatchNorm1d(8), ')})"
RECURRENT = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 3, 2, batch_first=True, dropout=0.3)
    def forward(self, x):
        return self.lstm(x)[0][:, -1]
net = Net()
"""
STEP = "F.cross_entropy(model(x.to(device)), y.to(device)).backward()"
MOVED_AND_SPLIT = """
parts = 1 if sys.argv[2:] == ["whole"] else 2
for some_x, some_y in zip(x.to(device).chunk(parts), y.to(device).chunk(parts)):
    (F.cross_entropy(model(some_x), some_y) / parts).backward()
"""
# With one GPU, both replicas are on it.
DATA_PARALLEL = 'net if device == "cpu" else nn.DataParallel(net, [0, getattr(torch, device).device_count() - 1])'


def script(
    *,
    set_up="",
    loader="loader = DataLoader(TensorDataset(X, Y), 8, shuffle=True)",
    net=WITH_DROPOUT,
    model="net",
    step=STEP,
):
    step = textwrap.indent(step.strip("\n"), "    ")
    return SCRIPT.format(register=IMPORT, set_up=set_up, loader=loader, net=net, model=model, step=step)


def distributed(**parts):
    """The standard DDP script, with its data and model on the device. Ranks share the GPUs that there are."""
    group = """
        backend = {"cpu": "gloo"}.get(device, device)
        if device == "cuda":
            torch.cuda.set_device(int(os.environ["RANK"]) % torch.cuda.device_count())
            backend = "nccl" if torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"]) else "gloo"
        dist.init_process_group(backend)
    """
    on_device = {
        "group": lines(IMPORT, group),
        "dataset": "dataset = TensorDataset(X.to(device), Y.to(device))",
        "net": "net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.2), nn.Linear(16, 3)).to(device)",
        "optimizer": "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)",
    }
    return program(**{**on_device, **parts})


def against_the_cpu(device, *reference_arguments):
    reference = " ".join(["PYTHON train.py cpu", *reference_arguments])
    return {"reference": reference, "candidate": f"PYTHON train.py {device}"}
