"""Whole checks that need no device but the CPU."""

import importlib.util
import shlex
import subprocess
import sys

import pytest
import torch
from programs import program
from verdicts import assert_same, marked_line

from samerun._core.errors import SamerunError

SCRIPT = """
    import sys
    import torch
    from torch import nn

    torch.manual_seed(0)
    x = torch.randn(32, 8)
    model = {model}.to(sys.argv[1])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for rows in torch.utils.data.DataLoader(x, 8):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
"""
PRODUCTS = SCRIPT.format(model="nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))")
SIDES = {"reference": "PYTHON train.py cpu", "candidate": "PYTHON train.py cpu"}


def test_precision_is_a_note_and_a_shorter_mantissa_moves_the_step_further(check_script):
    notes = {}
    for arithmetic in ("tf32", "tpu", "bf16"):
        result = check_script(PRODUCTS, precision=arithmetic, **SIDES)
        assert_same(result)
        assert result.findings, result.checks[-1]
        (note,) = result.findings
        assert (note.code, note.severity) == ("low-precision", "note") and arithmetic in note.message
        assert "nn.Linear" in marked_line(note)
        assert {layer["name"] for layer in note.evidence["layers"]} == {"0.weight", "0.bias", "2.weight", "2.bias"}
        notes[arithmetic] = note.evidence
    assert 1e-5 < notes["tf32"]["error"] < notes["tpu"]["error"] / 3
    assert 1e-4 < notes["bf16"]["error"] < 0.05
    # Adam's steps are 1e-4, and bfloat16 holds them only in a weight below 1/32.
    assert 0.8 < notes["bf16"]["rounded_away"]["0.weight"] < 1
    assert "rounded_away" not in notes["tf32"]


def test_requests_that_show_nothing_say_so(check_script, tmp_path):
    repro = tmp_path / "repro.py"
    no_products = check_script(SCRIPT.format(model="nn.PReLU()"), precision="tf32", repro=repro, **SIDES)
    no_replay = check_script(PRODUCTS, precision="tf32", replay=False, **SIDES)
    for result, reason in ((no_products, "no matrix product"), (no_replay, "--no-replay")):
        (check,) = (check for check in result.checks if check.name == "low-precision")
        assert check.status == "skipped" and reason in check.reason and not result.findings
    assert_same(no_products)
    assert "No script was written" in " ".join(no_products.notices) and not repro.exists()


def test_a_script_that_falls_back_to_the_cpu_is_not_taken_for_a_device(check_script):
    result = check_script(PRODUCTS, replay=False, **{**SIDES, "candidate": "PYTHON train.py cpu --device=mps"})
    assert "The candidate was given `--device=mps` but trained on the CPU" in " ".join(result.notices)


def test_repro_never_replaces_a_file_of_the_users(check_script, tmp_path):
    with pytest.raises(SamerunError, match="samerun did not write it"):
        check_script(PRODUCTS, repro=tmp_path / "train.py", **SIDES)
    assert "nn.Linear" in (tmp_path / "train.py").read_text()


@pytest.mark.skipif(importlib.util.find_spec("torch_xla") is not None, reason="torch_xla is installed")
def test_a_missing_package_is_named(check_script):
    source = PRODUCTS.replace("torch.manual_seed(0)", "if sys.argv[1] == 'xla': import torch_xla")
    with pytest.raises(SamerunError, match=r"(?s)The candidate .* Install torch_xla"):
        check_script(source, reference="PYTHON train.py cpu", candidate="PYTHON train.py xla")


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="this machine has an MPS device")
def test_a_missing_device_exits_2_and_says_what_to_install(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.ones(1).to('mps')\n")
    command = shlex.join([sys.executable, "train.py"])
    ran = subprocess.run(
        [sys.executable, "-m", "samerun", "check", "--reference", command, "--candidate", command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 2 and "pip install torch" in " ".join(ran.stderr.split())


def test_a_script_that_asks_before_it_needs_a_gpu_is_judged_on_its_gpu_branch(check_script):
    group = 'on_gpu = torch.cuda.is_available()\ndist.init_process_group("nccl")'
    result = check_script(program(group=group, wrap="model = DDP(net.cuda(), device_ids=[rank]) if on_gpu else net"))
    assert_same(result)
    assert "the nccl backend, train.py:" in result.notices[0]


@pytest.mark.thorough
def test_a_script_that_insists_on_a_gpu_under_torchrun(check_script):
    source = program(group='assert torch.cuda.is_available(), "this needs a GPU"\ndist.init_process_group("nccl")')
    launch = "PYTHON -m torch.distributed.run --standalone --nproc-per-node {} train.py"
    result = check_script(source, reference=launch.format(1), candidate=launch.format(2), replay=False)
    assert result.candidate.steps == 20 and "a stand-in took their place" in result.notices[0]


COUNTS_ITS_GPUS = """
    import torch

    def work(rank):
        model = torch.nn.Linear(2, 1).cuda(rank)
        model(torch.ones(4, 2).cuda(rank)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    for rank in range(torch.cuda.device_count()):
        work(rank)
"""


def test_a_script_that_does_nothing_without_gpus(check_script):
    command = "CUDA_VISIBLE_DEVICES=0,1 PYTHON train.py"
    assert check_script(COUNTS_ITS_GPUS, reference=command, candidate=command, replay=False).candidate.steps == 2


def test_a_script_that_trains_without_gpus_keeps_to_the_cpu(check_script):
    source = PRODUCTS.replace("sys.argv[1]", "'cuda' if torch.cuda.is_available() else 'cpu'")
    assert "stand-in" not in " ".join(check_script(source, replay=False, **SIDES).notices)


@pytest.mark.parametrize(("condition", "found"), [("world > 1", ["low-precision"]), ("True", [])])
def test_autocast_on_one_side_is_a_note(check_script, condition, found):
    loss = f"""
        with torch.autocast("cpu", enabled={condition}), torch.autocast("cuda", enabled=world > 1):
            loss = F.cross_entropy(model(x), y)
    """
    result = check_script(program(loss=loss))
    assert result.verdict == "same" and [finding.code for finding in result.findings] == found
    for note in result.findings:
        assert "autocast to bfloat16 here, and with float32" in note.message and "autocast" in marked_line(note)
