"""What the first release wrote still opens. `data/` was written by d5005f6 from `data/train.py`, and never changes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch

from samerun import invariant
from samerun._driver import checking
from samerun._driver.report.json import to_json
from samerun._driver.settings import Settings

DATA = Path(__file__).with_name("data")
TWO_RANKS = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "train.py"]


def report(*folders):
    return json.loads(to_json(checking.report([DATA / folder for folder in folders], Settings())))


def faults(document):
    return {finding["code"]: finding["location"]["line"] for finding in document["findings"]}


def test_a_kept_check_gives_the_report_that_it_gave():
    then, now = json.loads((DATA / "report.json").read_text()), report("check/reference", "check/candidate")
    assert faults(now) == faults(then) != {}
    assert (now["format"], now["verdict"], now["sides"]) == (then["format"], then["verdict"], then["sides"])
    assert now.keys() >= then.keys() and now["setup_differences"] == []
    assert all(new.keys() >= old.keys() for new, old in zip(now["findings"], then["findings"], strict=True))


def test_a_record_opens_whole():
    alone = report("record")
    assert "shared-noise" in faults(alone)
    side = alone["sides"]["candidate"]
    assert (side["processes"], side["steps"], side["samples"], side["ending"]) == (2, 12, 96, "finished")


def test_an_old_record_is_a_reference_for_a_new_one(check_script, tmp_path):
    check_script((DATA / "train.py").read_text(), replay=False, keep=tmp_path / "new")
    assert faults(report("check/reference", tmp_path / "new/candidate")) == faults(report("check/reference", "record"))


def test_a_kept_cure_still_applies():
    command = [sys.executable, "-m", "samerun", "run", "--fix", "--like", "cured", "--", *TWO_RANKS]
    done = subprocess.run(command, cwd=DATA, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    cured = set(re.findall(r"Remedy for ([a-z-]+):", done.stderr))
    assert cured == {"shared-noise", "repeated-order", "global-batch-changed", "gradient-scale"}


def test_a_pickled_model_draws_the_noise_that_it_drew():
    stored = torch.load(DATA / "invariant.pt", weights_only=False)
    invariant.seed(3)
    with invariant.at(5, [7, 2, 9]):
        torch.testing.assert_close(stored["model"](torch.ones(3, 4)), stored["output"])
    recipe = {"samples": 1000, "global_batch": 64, "learning_rate": 3e-4, "epochs": 3, "device_batch": 16}
    assert stored["plan"] == invariant.plan(**recipe, processes=2)
