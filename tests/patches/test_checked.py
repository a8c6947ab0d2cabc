"""Patches that a real check has to confirm, or to turn down."""

import py_compile
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import ROOT
from verdicts import alarms

from samerun._core.jobs import Job, Sandbox
from samerun._driver.launch import Launcher, parse_command
from samerun._driver.report.terminal import to_text

START = """\
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
data = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)
"""

NOISE_AND_ORDER = f"""{START}
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""

BY_HAND = f"""{START}
torch.manual_seed(SEED)
model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model[1] = nn.Linear(16, 1)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x in loader:
        optimizer.zero_grad()
        model.zero_grad()
        model(x).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= world
        optimizer.step()
"""


def apply(result):
    assert result.patch, to_text(result)
    subprocess.run(["git", "apply"], input=result.patch.encode(errors="surrogateescape"), check=True)


def test_one_patch_cures_two_findings_and_the_file_is_left_alone(check_script):
    result = check_script(NOISE_AND_ORDER, diff=True, replay=False, keep=Path("kept"))
    assert sorted(alarms(result)) == ["repeated-order", "shared-noise"]
    assert Path("train.py").read_text() == NOISE_AND_ORDER
    assert "The patch removes repeated-order, shared-noise" in result.notices[-1]
    apply(result)
    again = check_script(Path("train.py").read_text(), diff=True, replay=False)
    assert (alarms(again), again.patch) == ([], None)
    assert "no error or warning" in again.notices[-1]


def test_it_reaches_an_imported_module_past_its_cached_code(check_script):
    Path("training.py").write_text(BY_HAND.replace("SEED", "rank"))
    cached = Path(py_compile.compile("training.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH))
    code = cached.read_bytes()
    result = check_script("import training", diff=True, replay=False)
    assert cached.read_bytes() == code
    assert "The patch removes stale-optimizer, unsynced-init, clip-before-sync" in result.notices[-1], to_text(result)
    apply(result)


def test_an_edit_that_does_not_work_is_not_offered(check_script):
    deaf = "sampler = DistributedSampler(data)\nsampler.set_epoch = lambda epoch: None\n"
    source = NOISE_AND_ORDER.replace("sampler = DistributedSampler(data)\n", deaf)
    result = check_script(source, diff=True, replay=False, accept=("shared-noise",))
    assert result.patch is None
    assert "repeated-order at train.py:17: an edit was tried, and the finding stayed" in result.notices[-1]


def test_an_edit_that_brings_a_new_finding_is_left_out(check_script):
    harmful = "sampler = DistributedSampler(data)\nsampler.set_epoch = lambda e: setattr(sampler, 'epoch', e + rank)\n"
    source = NOISE_AND_ORDER.replace("sampler = DistributedSampler(data)\n", harmful)
    result = check_script(source, diff=True, replay=False)
    assert "has a new finding" in result.notices[-1], to_text(result)
    assert "manual_seed(torch.randint" in result.patch
    assert "set_epoch(epoch)" not in result.patch


@pytest.mark.parametrize("ending", ["", "raise SystemExit(3)", "1 / 0"])
def test_a_cold_interpreter_runs_the_copy_as_it_would_the_script(tmp_path, monkeypatch, ending):
    monkeypatch.chdir(tmp_path)
    script, copy = tmp_path / "main.py", tmp_path / "copy.txt"
    text = f"import sys\nprint(__name__, __file__, sys.argv, sys.path[0], sorted(globals()))\n{ending}\n"
    script.write_text(text)
    copy.write_text(text)
    plain = subprocess.run([sys.executable, "main.py", "-x"], capture_output=True, text=True)
    script.write_text("print('the original')")
    sandbox = Sandbox(str(tmp_path / "overlay"), templates={str(script): str(copy)})
    job = Job(sandbox=sandbox, patched_sources=(str(script),))
    with Launcher(warm=False) as launcher:
        running = launcher.start(parse_command(f"{sys.executable} main.py -x"), job, logs=tmp_path / "logs")
        while not running.done():
            time.sleep(0.02)
        assert running.exit_codes() == [plain.returncode]
        output = running.output(0, 50)
    assert output.startswith(plain.stdout.strip())
    assert "the original" not in output


def test_a_finding_that_another_edit_removes_is_not_said_to_be_left(check_script):
    result = check_script((ROOT / "examples/scale_out.py").read_text(), diff=True, replay=False)
    assert "The patch removes global-batch-changed, warmup-share, shared-noise" in result.notices[-1]
