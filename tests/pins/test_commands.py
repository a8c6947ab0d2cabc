"""As a user runs them: from a shell, and from pytest."""

import json
import subprocess
import sys

import pytest
from programs import program

pytestmark = pytest.mark.thorough


def run(folder, *words):
    return subprocess.run([sys.executable, "-m", *words], cwd=folder, capture_output=True, text=True, check=False)


def test_pin_and_check_in_another_folder(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "train.py").write_text(program())
    made = run(first, "samerun", "pin", "-o", "recipe.pin", "train.py")
    assert (made.returncode, made.stdout.splitlines()[-1].strip()) == (0, "samerun check --against recipe.pin train.py")
    later = first.rename(tmp_path / "later")
    (later / "train.py").write_text("# A new first line.\n" + program().replace("momentum=0.5", "momentum=0.6"))
    checked = run(later, "samerun", "check", "--against", "recipe.pin", "--json", "out.json", "-n", "2", "train.py")
    assert checked.returncode == 1
    assert [finding["code"] for finding in json.loads((later / "out.json").read_text())["findings"]] == [
        "optimizer-mismatch"
    ]


def test_the_fixture_writes_pins_only_when_asked(tmp_path):
    (tmp_path / "train.py").write_text(program())
    test = "def test_recipe(samerun):\n    samerun.assert_same('train.py', against='recipe.pin')\n"
    (tmp_path / "test_recipe.py").write_text(test)
    assert "pytest --samerun-pin" in run(tmp_path, "pytest").stdout
    assert run(tmp_path, "pytest", "--samerun-pin").returncode == 0
    pinned = (tmp_path / "recipe.pin").read_bytes()
    (tmp_path / "train.py").write_text(program().replace("momentum=0.5", "momentum=0.6"))
    assert "AssertionError: different: optimizer-mismatch" in run(tmp_path, "pytest").stdout
    assert (tmp_path / "recipe.pin").read_bytes() == pinned
