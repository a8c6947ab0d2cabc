"""The recorder on a lazy device."""

import os
import subprocess
import sys
from pathlib import Path

from verdicts import assert_same

from samerun._core.jobs import Job, Recording, environment
from samerun._driver.checking import report
from samerun._driver.records.reader import read_run
from samerun._driver.settings import Settings

LOOP = """
import torch, torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics

def train(steps, barrier):
    device = torch_xla.device()
    model = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.rand(4, 3, device=device)).square().mean().backward()
        optimizer.step()
        if barrier:
            torch_xla.sync()
    return model.weight
"""


def run(folder, source, record=None, **variables):
    (folder / "train.py").write_text(LOOP + source)
    env = {**os.environ, **variables}
    env = environment(Job(recording=Recording(str(record))), env) if record else env
    ran = subprocess.run([sys.executable, "train.py"], cwd=folder, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_observing_adds_no_barrier_and_no_execution_and_changes_no_number(tmp_path):
    source = """
for barrier in (True, False):
    weight = train(8, barrier)
    xm.wait_device_ops()
    print(metrics.counter_value("MarkStep"), metrics.metric_data("ExecuteTime")[0], xm.get_rng_state())
    print(weight.tolist())
"""
    assert run(tmp_path, source, tmp_path / "record") == run(tmp_path, source)
    steps = read_run(tmp_path / "record").first.steps
    assert len(steps) == 16 and all(step.changed == 1 for step in steps)
    assert [step.barriers for step in steps] == [*range(8), *[8] * 8]


def test_replicas_that_are_threads_get_a_record_each(tmp_path):
    source = """
def replica(index):
    train(2 + torch_xla.device().index, barrier=True)

if __name__ == "__main__":
    torch_xla.launch(replica, start_method="fork")
"""
    run(tmp_path, source, tmp_path / "record", CPU_NUM_DEVICES="2")
    streams = read_run(tmp_path / "record").streams
    assert len({stream.process.pid for stream in streams}) == 1
    assert sorted((stream.process.replica, len(stream.steps)) for stream in streams) == [("xla:0", 2), ("xla:1", 3)]
    assert all(stream.finished and len(stream.models) == 1 for stream in streams)
    assert streams[0].models.keys() == streams[1].models.keys()
    result = report([tmp_path / "record"], Settings())
    checks = {check.name: check for check in result.checks}
    assert result.verdict == "unproven" and checks["missing-sync"].status == "passed"
    assert "XLA replicas" in checks["shared-noise"].reason


def test_keyed_numbers_are_the_same_as_on_the_cpu():
    import torch
    import torch_xla

    from samerun._tensors import keyed

    samples = torch.arange(5)
    for draw, bounds in ((keyed.uniform, ()), (keyed.integers, (0, 1000))):
        on_device = draw(7, samples, (5, 3), *bounds, device=torch_xla.device())
        assert torch.equal(on_device.cpu(), draw(7, samples, (5, 3), *bounds))


def test_the_snippets_of_its_fixes_do_what_they_claim(tmp_path):
    run(tmp_path, (Path(__file__).parents[1] / "advice/on_xla.py").read_text())


def test_batches_that_a_device_loader_reads_ahead(check_script):
    source = """
        import sys, torch
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(torch.randn(48, 4), 8, shuffle=True)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
        if sys.argv[1:]:
            import torch_xla
            from torch_xla.distributed.parallel_loader import MpDeviceLoader
            model, loader = model.to(torch_xla.device()), MpDeviceLoader(loader, torch_xla.device())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(2):
            for x in loader:
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
    """
    result = check_script(source, reference="PYTHON train.py", candidate="PYTHON train.py xla")
    assert_same(result)
    assert (result.candidate.device, result.candidate.samples) == ("xla", 96)
