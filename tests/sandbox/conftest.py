import ctypes
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from samerun._core.jobs import Job, Sandbox, encode, environment
from samerun._core.overlay import Layout
from samerun._driver.launch import overlays


@functools.cache
def can_unshare(flags):
    return (
        bool(shutil.which("unshare")) and not subprocess.run(["unshare", flags, "true"], capture_output=True).returncode
    )


FILES = {
    "checkpoints/last.pt": "the user's checkpoint",
    "checkpoints/old/first.pt": "an older one",
    "train.log": "line 1\n",
    "config.yaml": "batch: {32/n}\n",
}
IS_ROOT = os.geteuid() == 0
CAN_MOUNT = IS_ROOT and can_unshare("-m")
USER, GROUP, SHARED_GROUP = 41001, 41002, 41003
AS_USER = {"user": [USER, GROUP, SHARED_GROUP]} if CAN_MOUNT else {}
# Each with the level that the sandbox must find by itself there.
MACHINES = {
    "root": ("namespace", {}),
    "namespace": ("namespace", AS_USER),
    "landlock": ("landlock", {**AS_USER, "without": ["unshare"]}),
    "old-landlock": ("landlock", {**AS_USER, "without": ["unshare"], "old_landlock": True}),
    "python": ("python", {**AS_USER, "without": ["unshare", "landlock"]}),
}


def snapshot(folder):
    """All that a change would alter."""
    return {
        str(path.relative_to(folder)): (path.lstat().st_mode, path.is_file() and (path.read_bytes(), path.stat()[8]))
        for path in sorted(folder.rglob("*"))
    }


class Project:
    """A user's folder, which no run may change."""

    def __init__(self, root, machine):
        self.root, self.folder, self.home = root, root / "project", root / "home"
        self.level, traits = MACHINES[machine]
        self.traits = dict(traits)
        self.overlays = set()
        # These get a group of the user's that is not their first, as on a cluster's shared disk.
        self.shared = []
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
        return Job(sandbox=Sandbox(str(self.root / overlay), **options))

    def start(self, argv, env):
        """On this project's machine, as its user."""
        if "user" in self.traits:
            for path in (self.root, *self.root.rglob("*")):
                os.lchown(path, USER, SHARED_GROUP if path in self.shared else GROUP)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_", "TORCH"))}
        variables = {"ENVIRONMENT": json.dumps(env({**inherited, "HOME": str(self.home)}))}
        machine = [sys.executable, "-S", Path(__file__).parent / "scripts/machine.py", json.dumps(self.traits)]
        before = self.snapshot()
        result = subprocess.run([*machine, *argv], cwd=self.folder, env=variables, capture_output=True, text=True)
        assert self.snapshot() == before
        return result

    def script(self, source):
        script = self.root / "script.py"
        script.write_text(source.read_text() if isinstance(source, Path) else textwrap.dedent(source))
        return script

    def run(self, source, *args, env=(), overlay="overlay", **options):
        job = self.job(overlay, **options)
        result = self.start(
            [sys.executable, self.script(source), *args], lambda base: environment(job, base | dict(env))
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert Layout(self.root / overlay).read_plan().level == self.level
        return result.stdout.strip()

    def launch(self, command, processes=None, env=()):
        """Through samerun's launcher. Returns each process's exit code and output."""
        job = encode(self.job(passthrough=[str(self.root / "logs")]))
        driver = Path(__file__).parent / "scripts/driver.py"
        argv = [
            sys.executable,
            driver,
            json.dumps(list(map(str, command))),
            json.dumps(processes),
            job,
            self.root / "logs",
        ]
        result = self.start(argv, lambda base: base | dict(env))
        assert result.returncode == 0, result.stderr
        return [tuple(ending) for ending in json.loads(result.stdout)]


def lack(machine):
    """Why this computer cannot play that machine. It asks the kernel, not the sandbox."""
    level = MACHINES[machine][0]
    if sys.platform != "linux":
        return "needs Linux"
    if (machine == "root" or (machine == "namespace" and IS_ROOT)) and not CAN_MOUNT:
        return "needs root's right to mount"
    if machine == "namespace" and not can_unshare("-Urm"):
        return "needs user namespaces"
    if level == "landlock" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (444, 0, 0, 1))) < 1:
        return "needs Landlock"
    return None


def pytest_configure(config):
    config.addinivalue_line("markers", "on(*machines): the kinds of machine that a test of the sandbox runs on")


def pytest_generate_tests(metafunc):
    if "machine" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("on")
        metafunc.parametrize("machine", marker.args if marker else ("namespace", "landlock", "python"))


@pytest.fixture
def project(machine):
    if reason := lack(machine):
        pytest.skip(reason)
    # Another user cannot enter pytest's own folders.
    with tempfile.TemporaryDirectory(prefix="samerun-test-") as root:
        project = Project(Path(root).resolve(), machine)
        yield project
        for overlay in project.overlays:
            overlays.discard(overlay)
