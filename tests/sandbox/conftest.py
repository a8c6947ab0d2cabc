import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from samerun import sandbox
from samerun.inject.job import environment

FILES = {
    "checkpoints/last.pt": "the user's checkpoint",
    "checkpoints/old/first.pt": "an older one",
    "train.log": "line 1\n",
    "config.yaml": "batch: {32/n}\n",
}


def snapshot(folder):
    """All that a change would alter. Python's bytecode caches are written directly."""
    paths = [path for path in sorted(folder.rglob("*")) if "__pycache__" not in path.parts]
    return {
        str(path.relative_to(folder)): (path.lstat().st_mode, path.is_file() and (path.read_bytes(), path.stat()[8]))
        for path in paths
    }


class Project:
    """A user's folder, which no run may change."""

    def __init__(self, root):
        self.root, self.folder, self.home = root, root / "project", root / "home"
        self.overlays = set()
        self.home.mkdir()
        for name, text in FILES.items():
            self.write(name, text)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def snapshot(self):
        return snapshot(self.folder)

    def job(self, overlay="overlay", **options):
        self.overlays.add(self.root / overlay)
        return {"samerun.sandbox": {"overlay": str(self.root / overlay), **options}}

    def run(self, source, *args, env=(), **options):
        script = self.root / "script.py"
        script.write_text(source.read_text() if isinstance(source, Path) else textwrap.dedent(source))
        base = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_", "TORCH_"))}
        variables = environment(self.job(**options), {**base, "HOME": str(self.home), **dict(env)})
        before = self.snapshot()
        result = subprocess.run(
            [sys.executable, script, *args], cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert self.snapshot() == before
        return result.stdout.strip()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    for overlay in project.overlays:
        sandbox.discard(overlay)
