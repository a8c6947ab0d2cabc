"""Small git repositories and wheels, for checks between versions."""

import os
import subprocess
import textwrap
import zipfile
from pathlib import Path

TRAIN = """
import torch
from recipe import loss_of

torch.manual_seed(0)
rows = torch.utils.data.TensorDataset(torch.randn(8, 3), torch.randn(8, 1))
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in torch.utils.data.DataLoader(rows, 4):
    optimizer.zero_grad()
    loss_of(model(x), y).backward()
    optimizer.step()
"""


def recipe(delta=1.0, remark=""):
    return f"import torch\n\n\ndef loss_of(out, y):\n    return torch.nn.functional.huber_loss(out, y, delta={delta})\n# {remark}\n"  # noqa: E501


def write(folder, files):
    for name, text in files.items():
        if text is None:
            (folder / name).unlink()
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))


def snapshot(folder):
    """Every file's content and time, those of .git too."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {file: (file.lstat().st_mtime_ns, file.is_symlink() or file.read_bytes()) for file in files}


class Project:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.git("init", "--initial-branch=main", "--template=")

    def git(self, *words):
        options = ["user.name=test", "user.email=test@example.invalid", "protocol.file.allow=always"]
        command = ["git", *(word for option in options for word in ("-c", option)), *words]
        env = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.run(command, cwd=self.folder, env=env, check=True, capture_output=True, text=True).stdout

    def commit(self, subject, files=None):
        """Gives its hash. Only `files` and what is staged go in."""
        write(self.folder, files or {})
        if files:
            self.git("add", "--", *files)
        self.git("commit", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD").strip()


def wheel(folder, name, version, files, requires=()):
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        **files,
        f"{info}/METADATA": "\n".join([*fields, *(f"Requires-Dist: {one}" for one in requires)]) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for inside, text in files.items():
            archive.writestr(inside, text)
    return path
