"""The CPU against XLA's real tracer and compiler."""

import subprocess
import sys

import pytest
from verdicts import alarms, assert_names, assert_same, marked_line

SCRIPT = """
import os, sys
import torch
import torch.nn.functional as F
from torch import nn

device = sys.argv[1]
on_xla = device == "xla"
if on_xla:
    {variables}
    import torch_xla
    import torch_xla.core.xla_model as xm

torch.manual_seed(0)
data = torch.randn(48, 4)
model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout(0.2), nn.Linear(4, 4, bias=False))
{before_the_move}
model.to(device)
{after_the_move}
for x in torch.utils.data.DataLoader(data, 6, shuffle=True):
    x = x.to(device)
    out = model(x + torch.randn_like(x))
    loss = {loss}
    model.zero_grad()
    loss.backward()
    optimizer.step()
    {after_the_step}
    if on_xla:
        {barrier}
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)"
TIE = "model[2].weight = model[0].weight"
WORDS = "words = torch.randint(30, (6, 5)).to(device)"
CORRECT = {
    "variables": "pass",
    "before_the_move": "",
    "after_the_move": OPTIMIZER,
    "loss": "F.mse_loss(out, x)",
    "after_the_step": "",
    "barrier": "torch_xla.sync()",
}


@pytest.fixture
def check(check_script):
    def run(parts, **settings):
        source = SCRIPT.format(**{**CORRECT, **parts})
        return check_script(source, reference="PYTHON train.py cpu", candidate="PYTHON train.py xla", **settings)

    return run


def test_the_correct_look_alike_of_every_fault_is_proved(check):
    parts = {
        "before_the_move": TIE,
        "after_the_move": f"{TIE}; {OPTIMIZER}",
        "after_the_step": "if on_xla:\n        with xm.fork_rng(): torch_xla.manual_seed(1)",
    }
    result = check(parts)
    assert_same(result)
    assert result.candidate.device == "xla"


def test_faults_of_the_loop(check):
    parts = {"barrier": "torch_xla.manual_seed(1)", "before_the_move": TIE}
    result = check(parts, replay=False)
    assert alarms(result) == ["untied-weights", "frozen-noise", "missing-sync"]
    assert TIE in marked_line(result.findings[0]) and "optimizer.step" in marked_line(result.findings[2])
    assert "xm.fork_rng" in result.findings[1].fix


def test_an_optimizer_that_is_built_before_the_move_is_stale(check):
    result = check({"before_the_move": OPTIMIZER, "after_the_move": ""}, replay=False)
    assert_names(result, "stale-optimizer", "SGD")


def test_an_optimizer_that_goes_stale_through_a_later_move(check):
    parts = {
        "before_the_move": "steps = 0",
        "after_the_step": "if (steps := steps + 1) == 5:\n        model.cpu().to(device)",
    }
    assert_names(check(parts), "stale-optimizer", "SGD")


def test_weights_that_only_claim_to_be_float32_lose_their_updates(check):
    result = check({"variables": "os.environ['XLA_USE_BF16'] = '1'"}, replay=False)
    assert "XLA_USE_BF16" in assert_names(result, "lost-updates", "SGD").fix


def test_a_wrong_operator_is_told_from_a_harmless_one_and_exported(check, tmp_path):
    """Both are wrong in torch_xla 2.9: a shift of a negative number, and the maximum of a frozen, negative bag."""
    parts = {
        "after_the_move": f"{OPTIMIZER}; table = -torch.rand(30, 4).to(device); {WORDS}",
        "loss": "0 * (-words >> 1).sum() + (\n        F.mse_loss(out, F.embedding_bag(words, table, mode='max')))",
    }
    repro = tmp_path / "repro.py"
    result = check(parts, repro=repro)
    finding = assert_names(result, "op-mismatch", "embedding_bag")
    assert finding.evidence["cause"].endswith("`__rshift__`, the step agrees")
    assert "made up" in " ".join(result.notices)
    source = repro.read_text()
    assert len(source.splitlines()) < 30 and "torch_xla 2." in source
    assert [line for line in source.splitlines() if "import" in line] == ["import torch", "import torch_xla"]
    ran = subprocess.run([sys.executable, repro], capture_output=True, text=True)
    assert "AssertionError: xla differs" in ran.stderr


def test_a_harmless_operator_is_not_blamed_for_the_scripts_own_difference(check):
    parts = {
        "after_the_move": f"{OPTIMIZER}; {WORDS}",
        "loss": "0 * (-words >> 1).sum() + (F.l1_loss if on_xla else F.mse_loss)(out, x)",
    }
    assert alarms(check(parts)) == ["objective-mismatch"]


def test_a_wrong_gradient_is_found_and_a_script_that_does_not_fail_is_withheld(check, tmp_path):
    """The faulty kernel is the training script's own, so the exported script does not have it."""
    kernel = "library = torch.library.Library('aten', 'IMPL'); library.impl('tanh_backward', lambda g, y: g * y, 'XLA')"
    repro = tmp_path / "repro.py"
    result = check({"before_the_move": kernel, "loss": "F.mse_loss(out.tanh(), x)"}, repro=repro)
    assert assert_names(result, "op-mismatch", "tanh").message == "`tanh` gives a wrong gradient on xla"
    assert "gives the right result" in " ".join(result.notices) and not repro.exists()
