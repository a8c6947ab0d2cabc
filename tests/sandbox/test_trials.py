import json
import sys
from pathlib import Path

import pytest

from samerun.cli import main

SCRIPT = """
import os, sys
assert open("best.txt").read().strip() in ("the user's", "edited")
assert os.system("rm -r checkpoints && echo %s > best.txt && cp best.txt new.txt" % sys.argv[1]) == 0
assert open("new.txt").read() == open("best.txt").read()
assert os.system(f"echo accuracy: $(cat new.txt) > result.txt") == 0
"""


@pytest.mark.on("namespace")
def test_a_study_reads_what_programs_wrote_and_does_not_take_it_for_its_input(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("train.py", SCRIPT)
    project.write("best.txt", "the user's")
    command, report = f"{sys.executable} train.py {{seed}}", project.root / "report.json"

    def study():
        before = project.snapshot()
        options = ["--metric", "accuracy", "--metric-file", "result.txt", "--max-runs", "2", "--json", str(report)]
        main(
            ["trials", "--reference", command, "--candidate", command, "--store", str(project.root / "store"), *options]
        )
        assert project.snapshot() == before
        runs = json.loads(report.read_text())["sides"]["reference"]["runs"]
        assert [run["value"] for run in runs] == [run["seed"] for run in runs]
        return [run["reused"] for run in runs]

    assert (study(), study()) == ([False, False], [True, True])
    Path("best.txt").write_text("edited")
    assert study() == [False, False]
