"""`why` on real training: the check, the remedies and the command."""

import json
from pathlib import Path

import pytest

import samerun._driver.launch
from samerun._driver.launch import Launcher, script_command
from samerun._driver.settings import Settings
from samerun._driver.trials.executors import local
from samerun._driver.trials.setups import Setup
from samerun._driver.why.causes import diagnose
from samerun.cli import main

SCRIPT = """\
import sys
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
data = torch.randn(48, 4, generator=torch.Generator().manual_seed(0)) / 100 + 1
loader = DataLoader(data, batch_size=int(sys.argv[1]), sampler=DistributedSampler(data))
network = torch.nn.Linear(4, 1)
torch.nn.init.zeros_(network.weight)
torch.nn.init.zeros_(network.bias)
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in loader:
    optimizer.zero_grad()
    (model(x) - 1).square().mean().backward()
    optimizer.step()
print("error:", 1 - network.weight.sum().item() - network.bias.item())
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)


def test_the_command_states_its_cost_and_explains_a_grown_batch(warm_launcher, monkeypatch, capfd):
    class Borrowed(Launcher):
        """The session's interpreters, which saves four imports of torch."""

        def start(self, *args, **options):
            return warm_launcher.start(*args, **options)

    for module in (samerun._driver.launch, local):
        monkeypatch.setattr(module, "Launcher", Borrowed)
    flags = ["-n", "2", "--metric", "error", "--max-runs", "3", "--no-replay", "--json", "why.json"]
    code = main(["why", *flags, "train.py", "4", "--password", "made-up"])
    out, err = capfd.readouterr()
    assert code == 1, out + err
    assert err.index("at most 9 runs") < err.index("seed 1 of")
    [cause] = json.loads(Path("why.json").read_text())["causes"]
    assert cause["codes"] == ["global-batch-changed"]
    assert cause["part"]["share"] == pytest.approx(1, abs=0.02)
    assert "(train.py:9)" in out
    assert "made-up" not in out + err + Path("why.json").read_text()


def test_a_remedy_that_cannot_act_is_not_measured_as_harmless(warm_launcher):
    # No batch size gives two processes a global batch of 3. With one seed, they draw the same masks.
    Path("train.py").write_text(SCRIPT.replace("model(x) - 1", "model(torch.nn.functional.dropout(x)) - 1"))
    sides = [Setup(name, script_command(["train.py", "3"], n)) for name, n in (("reference", 1), ("candidate", 2))]
    diagnosis = diagnose(*sides, Settings(replay=False), warm_launcher, lambda text, share: None)
    assert [(cause.name, cause.is_on_both_sides) for cause in diagnosis.causes] == [("shared-noise", False)]
    assert [(c.name, c.obstacle) for c in diagnosis.others] == [
        ("global-batch-changed", "its remedy did not remove it")
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "which metric"),
        (["--metric", "error", "--max-runs", "1"], "2 or more"),
        (["--metric=e", "--margin=0"], "above"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(flags, message, capfd):
    assert main(["why", "-n", "2", *flags, "train.py", "4"]) == 2
    err = capfd.readouterr().err
    assert message in err
    assert "observing" not in err
