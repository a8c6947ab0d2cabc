"""Small distributions, laid out as `pip install --target` leaves them, and a script that trains with one."""

import textwrap

LIBRARY = {
    "__init__.py": "from tinytrain.loop import fit\nfrom tinytrain.models import Tagger",
    "models.py": """
        import torch.nn.functional as F
        from torch import nn

        class Tagger(nn.Module):
            def __init__(self, smoothing):
                super().__init__()
                self.layer, self.smoothing = nn.Linear(4, 3), smoothing

            def forward(self, x, y):
                scores = {scores}
                return F.cross_entropy(scores, {targets}, label_smoothing=self.smoothing)
    """,
    "loop.py": """
        import torch

        def fit(model, loader, parts, before_step=None):
            optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), len(loader)
            for number, batch in zip(range({taken}), loader):
                window = min(parts, batches - number // parts * parts)
                (model(*batch) / {divisor}).backward()
                if number % parts == window - 1:
                    if before_step:
                        before_step(model)
                    optimizer.step()
                    optimizer.zero_grad()
    """,
}
CORRECT = {"scores": "self.layer(x)", "targets": "y", "divisor": "window", "taken": "batches"}

# It finds its libraries beside itself, so that both sides can start from one warm interpreter.
SCRIPT = """
import argparse, os, sys
import torch
from torch.utils.data import DataLoader, TensorDataset
sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), "libs"))
import tinytrain

cli = argparse.ArgumentParser()
for name, default in dict(rows=32, size=8, parts=1, smoothing=0.0, halve=1, output_dir="").items():
    cli.add_argument(f"--{name}", type=type(default), default=default)
args = cli.parse_args()
torch.manual_seed(0)
x = torch.randn(args.rows, 4)
y = (x[:, 0] > 0).long() + (x[:, 1] > 0).long()
model = tinytrain.Tagger(args.smoothing)
before_step = None
$more
tinytrain.fit(model, DataLoader(TensorDataset(x, y), args.size), args.parts, before_step)
"""


def install(folder, name, version, files, package=None):
    package = package or name
    for file, text in files.items():
        (folder / package).mkdir(parents=True, exist_ok=True)
        (folder / package / file).write_text(textwrap.dedent(text).lstrip("\n"))
    metadata = folder / f"{name}-{version}.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (metadata / "RECORD").write_text("".join(f"{package}/{file},,\n" for file in files))
    return metadata


def project(folder, version, more="", **faults):
    """The script, with that release of the library beside it."""
    files = {file: text.format(**CORRECT | faults) for file, text in LIBRARY.items()}
    install(folder / "libs", "tiny_train", version, files, "tinytrain")
    (folder / "train.py").write_text(SCRIPT.replace("$more", textwrap.dedent(more)))
