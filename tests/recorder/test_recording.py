import json
import re
import zlib
from pathlib import Path

import pytest
from programs import PARTS, lines, program

from samerun._core.record import schema
from samerun._core.record.layout import FRAME
from samerun._driver import checking
from samerun._driver.evidence.replicas import first_unequal_weights
from samerun._driver.records.reader import read_run
from samerun._driver.records.run import Runs
from samerun._driver.settings import Settings

FRAMEWORKS = Path(__file__).with_name("frameworks.py")


@pytest.fixture
def script(tmp_path):
    def write(**parts):
        (tmp_path / "train.py").write_text(program(**parts))
        return tmp_path / "train.py"

    return write


@pytest.mark.parametrize(
    ("framework", "samples"), [("plain", 96), ("accelerate", 96), ("trainer", 144), ("lightning", 96)]
)
def test_an_observed_run_is_bit_identical(run_script, tmp_path, framework, samples):
    plain, observed = (run_script(FRAMEWORKS, framework, record=record) for record in (None, tmp_path / "record"))
    assert re.search("digest .*", plain)[0] == re.search("digest .*", observed)[0]
    run = read_run(tmp_path / "record")
    assert run.first.status.samples == samples
    assert run.frameworks[:1] == [framework] * (framework != "plain")
    assert {draw.name for draw in run.first.training[0].draws} == {"random", "normal", "rand"}
    (setup,) = run.first.all(schema.Setup)
    holders = {"accelerate": ["Accelerator"], "trainer": ["TrainingArguments", "Accelerator"], "lightning": ["Trainer"]}
    assert list(setup.settings) == [*holders.get(framework, []), "torch"]
    assert len(json.dumps(vars(setup))) < 10_000


def test_nothing_that_the_script_drops_is_kept_alive(run_script, tmp_path):
    assert run_script(FRAMEWORKS.with_name("folds.py"), n=2, record=tmp_path / "record").splitlines()[-1] == "{}"
    run = read_run(tmp_path / "record")
    assert run.finished and not run.notes("fault")
    assert len(run.first.models) == len(run.first.optimizers) == 9
    assert all(batch.indices for batch in run.first.training)


def test_a_model_that_one_rank_keeps_longer_is_no_drift(run_script, script, tmp_path):
    net = lines(PARTS["net"], "kept = nn.Linear(6, 1)\nkept(X)\nkept = kept if rank else None")
    run_script(script(net=net, end="kept = None"), n=2, record=tmp_path / "record")
    run = read_run(tmp_path / "record")
    assert len({stream.steps[0].weights for stream in run.streams}) == 2
    assert first_unequal_weights(Runs(run)) is None


def test_a_record_holds_no_data_and_no_secret(run_script, script, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2")
    dataset = "dataset = [(x, y, 'patient Ada') for x, y in zip(X, Y)]"
    arguments = ["--token", "1234", "--url=https://me:hunter2@example.org", "hunter2", "--epochs", "3"]
    run_script(script(dataset=dataset, loop="for x, y, _ in loader:"), *arguments, record=tmp_path / "record")
    (file,) = (tmp_path / "record").iterdir()
    rest, inflate, text = file.read_bytes().split(b"\n", 2)[2], zlib.decompressobj(), b""
    while rest:
        length = FRAME.unpack_from(rest)[0]
        text, rest = text + inflate.decompress(rest[FRAME.size :][:length]), rest[FRAME.size + length :]
    assert b"train.py --token ... --url=... ... --epochs 3" in text
    assert b"hunter2" not in text
    assert b"Ada" not in text


def test_report_finds_faults_in_one_record_and_says_what_it_lacks(run_script, script, tmp_path):
    run_script(script(loss="loss = F.cross_entropy(net(x), y)"), n=2, record=tmp_path / "record")
    result = checking.report([tmp_path / "record"], Settings())
    assert [finding.code for finding in result.findings] == ["unsynced-gradients"]
    assert {check.name: check.reason for check in result.checks}[
        "warmup-share"
    ] == "it needs a reference to compare with"

    max((tmp_path / "record").iterdir(), key=lambda path: read_run(path.parent).streams[1].path == path).unlink()
    assert "no file for rank 1 of 2" in checking.report([tmp_path / "record"], Settings()).checks[-1].reason


def test_a_record_that_was_cut_off_opens_and_says_so(run_script, script, tmp_path):
    run_script(script(end="import time; time.sleep(0.6)"), record=tmp_path / "record")
    (file,) = (tmp_path / "record").iterdir()
    file.write_bytes(file.read_bytes()[:-20])
    result = checking.report([tmp_path / "record"], Settings())
    assert result.candidate.ending == "cut off"
    assert "cut off" in result.checks[-1].reason


def test_a_full_disk_turns_the_recorder_off_and_training_goes_on(run_script, script, tmp_path):
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))"
    output = run_script(
        script(seed=limit, end="import time; time.sleep(0.6); print('epoch', epoch)"), record=tmp_path / "r"
    )
    assert "recording stopped" in output
    assert "epoch 1" in output
    assert read_run(tmp_path / "r").first.end is None


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_nor_does_training_end_when_the_log_is_on_that_disk_too(run_script, script, tmp_path):
    full = """
    import resource, time
    sys.stderr = open("/dev/full", "w", buffering=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
    """
    output = run_script(script(seed=full, end="time.sleep(0.6); print('epoch', epoch)"), record=tmp_path / "r")
    assert "epoch 1" in output
    assert read_run(tmp_path / "r").first.status.ended == "off"


def test_scripted_and_compiled_code_still_runs(run_script, script, tmp_path):
    net = """
    class Noise(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.1) + 0.1 * torch.randn_like(x)
    net = nn.Sequential(nn.Linear(6, 16), torch.jit.script(Noise()), nn.Linear(16, 3))
    net[0] = torch.compile(nn.Sequential(net[0], Noise()), backend="aot_eager", fullgraph=True)
    with torch.device("meta"):
        assert torch.randn(2).is_meta
    """
    path = script(net=net, step=lines(PARTS["step"], "print(loss.item())"))
    assert run_script(path, record=tmp_path / "record").splitlines()[-20:] == run_script(path).splitlines()[-20:]
    assert read_run(tmp_path / "record").first.status.steps == 20


def test_what_first_happens_late_in_a_run_is_recorded(run_script, script, tmp_path):
    late = """
    if epoch == 7:
        order = torch.randperm(5)
        model.eval()
        with torch.no_grad():
            dist.all_reduce(model(held_x).sum())
        model.train()
    """
    run_script(script(dataset="dataset, epochs = TensorDataset(X, Y), 9", end=late), record=tmp_path / "record")
    stream = read_run(tmp_path / "record").first
    assert [event.step for event in stream.all(schema.Reduction)] == [80]
    assert [draw.step for draw in stream.all(schema.Draws) if draw.shape == [5]] == [80]
    assert stream.steps[-1].index == 89


def test_a_large_models_weights_are_read_less_often_and_still_show_drift(run_script, script, tmp_path):
    net = lines(PARTS["net"], "net.table = nn.Parameter(torch.zeros(2**24), requires_grad=False)")
    step = lines(PARTS["step"], "if scheduler.last_epoch == 10:\n    net.table[12345] += rank")
    run_script(script(net=net, step=step), n=2, record=tmp_path / "record")
    steps = read_run(tmp_path / "record").first.steps
    assert all(step.gradients is not None for step in steps)
    assert [step.count for step in steps if step.weights is not None] == [0, 1, 2, 3, 4, 8, 16]
    (finding,) = checking.report([tmp_path / "record"], Settings()).findings
    assert finding.code == "replica-drift"
    assert "between steps 9 and 17" in finding.message
