import functools
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from verdicts import alarms, assert_names

import samerun
from samerun._driver.api import Checker

TRAINING = """\
import torch
import torch.distributed as dist


def train(batch=4, dropout=0.0):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = torch.randn(32, 4)
    loader = torch.utils.data.DataLoader(data[dist.get_rank() :: dist.get_world_size()], batch)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(dropout), torch.nn.Linear(16, 1))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    import sys

    train(int(sys.argv[1]))
"""


@pytest.fixture
def checker(warm_launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("training.py").write_text(TRAINING)
    return Checker(warm_launcher)


def test_the_package_stays_light():
    code = (
        "import sys, samerun; assert 'samerun.api' not in sys.modules; from samerun import *;"
        "assert 'torch' not in sys.modules; print(*samerun.__all__, hasattr(samerun, 'nothing'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code])
    assert printed == b"Report SamerunError assert_same check pin False\n"


def test_a_correct_script_passes(checker):
    report = checker.assert_same(Path("training.py"), ["{8/n}"])
    assert isinstance(report, samerun.Report)
    assert json.loads(report.to_json())["verdict"] == "same"


def test_unproven_fails_unless_that_is_allowed(checker):
    with pytest.raises(AssertionError, match=r"^unproven: no error or warning; .*verified"):
        checker.assert_same("-m training", ["{8/n}"], replay=False)
    assert checker.assert_same("training.py", ["{8/n}"], replay=False, require_proof=False).verdict == "unproven"


def test_a_closure_is_checked_with_its_arguments(checker):
    total = 8

    def with_dropout(rate):
        import os

        import training

        training.train(total // int(os.environ["WORLD_SIZE"]), rate)

    report = checker.check(with_dropout, [0.5], replay=False)
    assert_names(report, "shared-noise", at="manual_seed")
    assert report.candidate.command == "with_dropout(...)"


def fit(rate):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for x in torch.randn(6, 8, 4):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


def test_two_functions_are_compared(checker):
    sides = {"reference": functools.partial(fit, 0.1), "candidate": functools.partial(fit, 0.3)}
    assert alarms(checker.check(**sides, replay=False)) == ["learning-rate-changed"]


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {}, "Give either"),
        (("training.py",), {"candidate": "python training.py"}, "Give either"),
        ((), {"reference": "python training.py"}, "Give either"),
        ((), {"reference": fit, "candidate": fit, "n": 2}, "take no `args`"),
        ((), {"reference": ["python"], "candidate": fit}, "are commands"),
        (("missing.py",), {}, "does not exist"),
        ((0.93,), {}, "not a float"),
        (("training.py", "--batch 8"), {}, "list or tuple"),
        (("training.py",), {"n": 0}, "number of processes"),
        (("training.py",), {"max_sample": 3}, "Did you mean"),
        ((fit, [threading.Lock()]), {}, "`fit` cannot be sent.*lock"),
    ],
)
def test_bad_arguments_are_named(checker, args, options, message):
    with pytest.raises(samerun.SamerunError, match=message):
        samerun.check(*args, **options)
