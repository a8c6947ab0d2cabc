"""Runs each page's commands in order, through a shell, in a small project. `make test-manual` runs these."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import EXAMPLES, PAGES, ROOT, commands_in
from projects import Project


def obstacle(page, command):
    if "xla" in command:
        return "it needs torch_xla; `make test-xla` compares the same two devices"
    if page in EXAMPLES and any(command in commands_in(other) for other in PAGES):
        return "a page shows the same command"
    if "--package" in command:
        return "it needs a package index; tests/bisecting searches local wheels"
    if command.startswith("make "):
        return "it builds the environment that this test runs in"
    return None


def expected_exits(page, command):
    """The examples have their faults, and the project has none. A study may end undecided."""
    if "# exits 1" in command or page in EXAMPLES:
        return {1}
    return {0, 1} if command.startswith("samerun trials") else {0}


@pytest.fixture
def project(tmp_path):
    shutil.copytree(Path(__file__).with_name("project"), tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    table = re.search(r"```csv\n(.*?)```", (ROOT / "docs/trials.md").read_text(), flags=re.DOTALL)
    (tmp_path / "runs.csv").write_text(table[1])
    history, script = Project(tmp_path), (tmp_path / "train.py").read_text()
    history.git("tag", "v1.0", history.commit("Start", {"train.py": script.replace("lr=0.5", "lr=0.1")}))
    history.commit("Raise the learning rate", {"train.py": script})
    history.commit("Change nothing")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES + EXAMPLES if commands_in(page)], ids=lambda page: page.name)
def test_its_commands_run(project, page):
    commands = [command for command in commands_in(page) if not obstacle(page, command)]
    if not commands:
        pytest.skip(obstacle(page, commands_in(page)[0]))
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for command in commands:
        if not shutil.which(command.split()[0], path=env["PATH"]):
            pytest.skip(f"{command.split()[0]} is not installed")
        done = subprocess.run(["bash", "-c", command], cwd=project, env=env, capture_output=True, text=True)
        assert done.returncode in expected_exits(page, command), f"{command}\n{done.stdout}\n{done.stderr}"
