"""The import contracts fail when a line would run in the wrong process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from commands import ROOT

PLANTED = {
    "_driver/report/terminal.py": "torch",
    "_driver/checking/checks.py": "torch",
    "_driver/rules/shared_noise.py": "samerun._agent.manifest",
    "_agent/recorder/writer.py": "msgspec",
    "_agent/loop/steps.py": "samerun._driver.settings",
    "_core/findings.py": "numpy",
    "invariant/noise.py": "rich",
}


def test_each_planted_import_breaks_a_contract(tmp_path):
    shutil.copytree(ROOT / "src/samerun", tmp_path / "samerun", ignore=shutil.ignore_patterns("__pycache__"))
    for file, module in PLANTED.items():
        with (tmp_path / "samerun" / file).open("a") as source:
            source.write(f"import {module}\n")
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache", "--config", ROOT / "pyproject.toml"]
    env = {**os.environ, "COLUMNS": "400"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    for file, module in PLANTED.items():
        assert f"samerun.{file.removesuffix('.py').replace('/', '.')} -> {module}" in " ".join(done.stdout.split())
