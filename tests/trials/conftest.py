import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from samerun.cli import main

# score SEED SHIFT: noise that both sides share, noise of this side's own, and the shift.
SCORE = """\
echo "$1 $2" >> calls.txt
awk -v seed="$1" -v shift="$2" 'BEGIN {
  own = (seed * (shift == "0" ? 7 : 13)) % 17
  printf "accuracy: %.5f\\n", 0.7 + (seed % 101) / 1000 + own / 5000 + shift
}'
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("score.sh").write_text(SCORE)
    return tmp_path


@pytest.fixture
def trials(project, capfd):
    """Run `samerun trials` in this process."""

    def run(*arguments):
        report = project / "report.json"
        code = main(["trials", "--json", str(report), *map(str, arguments)])
        out, err = (" ".join(text.split()) for text in capfd.readouterr())
        return SimpleNamespace(code=code, out=out, err=err, json=report.exists() and json.loads(report.read_text()))

    return run


@pytest.fixture
def compare(trials):
    def run(reference, candidate, *arguments, metric="accuracy"):
        return trials("--reference", reference, "--candidate", candidate, "--metric", metric, *arguments)

    return run
