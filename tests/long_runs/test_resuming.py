import pytest
from verdicts import alarms, assert_clean, marked_line

SCRIPT = """
import os, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 4), torch.randn(48, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1)))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
torch.manual_seed(100 + rank)
first = 0
if os.path.exists("last-0.pt"):
    saved = torch.load(f"last-{rank}.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    torch.set_rng_state(saved["generator"])
    first = saved["epoch"] + 1
for epoch in range(first, 4):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    scheduler.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    torch.save({**state, "epoch": epoch, "generator": torch.get_rng_state()}, f"last-{rank}.pt")
"""
DISTRIBUTED = (
    ("import os,", "import torch.distributed.checkpoint as dcp, torch.distributed.checkpoint.state_dict, os,"),
    ("    saved = torch", "    dcp.state_dict.get_optimizer_state_dict(model, optimizer)\n    saved = torch"),
    ('if os.path.exists("last-0.pt"):', 'if os.path.exists("shards"):'),
    ('model.load_state_dict(saved["model"])', 'dcp.load(model.state_dict(), checkpoint_id="shards")'),
    ("    state = {", '    dcp.save(model.state_dict(), checkpoint_id="shards")\n    state = {'),
)


AVERAGED = (
    ("first = 0", "first, average = 0, torch.optim.swa_utils.AveragedModel(model.module)"),
    ("    first = saved", '    average.load_state_dict(saved["average"])\n    first = saved'),
    ("optimizer.step()", "optimizer.step()\n        average.update_parameters(model.module)"),
    ('"epoch": epoch,', '"epoch": epoch, "average": average.state_dict(),'),
)


@pytest.fixture
def resume(check_script):
    def run(*changes, step=4, n=2):
        source = SCRIPT
        for old, new in changes:
            assert old in source
            source = source.replace(old, new)
        return check_script(source, n=n, resume_at=step, replay=False, max_samples=8, skim_seconds=0)

    return run


def without(*starts):
    return [(f"    {start}", f"    # {start}") for start in starts]


def outcome(result):
    return next((check.status, check.reason) for check in result.checks if check.name == "resume-mismatch")


def test_a_whole_checkpoint_goes_on_exactly(resume, tmp_path):
    """The weights go through a distributed checkpoint, and the rest through `torch.save`."""
    result = resume(*DISTRIBUTED, *AVERAGED)
    assert (result.findings, outcome(result)) == ((), ("passed", ""))
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


def test_each_thing_that_starts_again_is_named_at_its_line(resume):
    result = resume(*without("optimizer.load", "scheduler.load", "torch.set_rng_state", "first = saved"))
    expected = {
        "optimizer's state starts again": "Adam",
        "schedule does not go on": "StepLR",
        "step 7 gets the batch of step 1 again": "in loader",
        "generator starts again": "manual_seed(100 + rank)",
    }
    assert alarms(result) == ["resume-mismatch"] * 4
    for finding, (words, line) in zip(result.findings, expected.items(), strict=True):
        assert finding.message.startswith("resumed at step 6, ")
        assert words in finding.message
        assert line in marked_line(finding)


def test_unloaded_weights_and_one_generator_for_all_ranks(resume):
    result = resume(*without("model.load"), ('load(f"last-{rank}.pt")', 'load("last-0.pt")'))
    weights, generators = result.findings
    assert "weights on rank 0" in weights.message and "torch.load" in marked_line(weights)
    assert "ranks 0 and 1 draw the same" in generators.message


def test_a_moving_average_that_is_not_loaded(resume):
    (finding,) = resume(*AVERAGED, *without("average.load"), n=1).findings
    assert "moving average" in finding.message and "AveragedModel" in marked_line(finding)
    assert finding.severity == "error"


def test_a_spare_copy_that_is_not_loaded_is_only_a_note(resume):
    fills = ("    state = {", "    average.update_parameters(model.module)\n    state = {")
    result = resume(AVERAGED[0], fills, ("range(first, 4)", "range(first, 2)"), n=1)
    assert [finding.severity for finding in result.findings] == ["note"]


# Each kind of state outside the optimizer, beside things that look like state and need not be saved.
STATE = (
    ("torch.nn.Dropout(), ", "torch.nn.Dropout(), torch.nn.BatchNorm1d(4), "),
    (
        "first = 0",
        """first = 0
weights = list(model.parameters())
criterion = torch.nn.Module()
criterion.register_buffer("centre", torch.zeros(1))
shadow = {name: p.detach().clone() for name, p in model.named_parameters()} if rank == 0 else {}
scaler = torch.amp.GradScaler("cpu", growth_interval=4)
baseline = torch.zeros(())
spare, best = ([p.detach().clone() for p in weights] for _ in range(2))
total, staged = torch.zeros(()), torch.zeros(8 // world, 4)""",
    ),
    (
        "        (model(x) - y).square().mean().backward()\n        optimizer.step()",
        """        staged.copy_(x)
        output = model(staged)
        loss = (output - criterion.centre - baseline - y).square().mean()
        scaler.scale(loss).backward()
        for kept, p in zip(spare, weights):
            kept.data.copy_(p.data)
        scaler.step(optimizer)
        scaler.update()
        mean = output.detach().mean()
        dist.all_reduce(mean)
        criterion.centre.lerp_(mean, 0.1)
        baseline = 0.9 * baseline + 0.1 * mean
        total += loss.detach()
        for kept, p in zip(shadow.values(), weights):
            kept.copy_(0.9 * kept + 0.1 * p.detach())""",
    ),
    ('"epoch": epoch,', '"epoch": epoch, "own": (criterion.state_dict(), shadow, scaler.state_dict(), baseline),'),
    ("    state = {", "    best = [p.detach().clone() for p in weights]\n    state = {"),
    (
        '    model.load_state_dict(saved["model"])',
        """    model.load_state_dict(torch.load("last-0.pt")["model"])
    criterion.load_state_dict(saved["own"][0])
    shadow = saved["own"][1]
    scaler.load_state_dict(saved["own"][2])
    baseline = saved["own"][3]""",
    ),
)


def errors(result):
    return [finding for finding in result.findings if finding.severity != "note"]


def test_state_that_comes_back_or_need_not_is_not_accused(resume):
    """With other noise and other batches, which move a buffer elsewhere within the first step."""
    reseeded = ('torch.set_rng_state(saved["generator"])', "torch.manual_seed(7 + rank); sampler.seed = 50")
    result = resume(*STATE, reseeded)
    assert errors(result) == []
    assert not [finding for finding in result.findings if "loses" in finding.message]


def test_each_kind_of_lost_state_is_named_at_its_line(resume):
    result = resume(*STATE, *without("criterion.load", "shadow = saved", "scaler.load", "baseline = saved"))
    expected = {
        "criterion = ": "a buffer: `centre` on rank 0 is 0, against ",
        "scaler = ": "the loss scale: `scale` on rank 0 is 65536, against 131072 unbroken",
        "shadow = {": "moving average of the weights: `shadow['1.weight']` on rank 0",
        "baseline = torch": "goes into the loss: `baseline` on rank 0 is 0, against ",
    }
    assert len(errors(result)) == len(expected)
    for line, words in expected.items():
        assert any(line in marked_line(finding) and words in finding.message for finding in errors(result))


def test_state_that_only_rank_0_loads(resume):
    (finding,) = errors(resume(*STATE, ("    criterion.load", "    rank or criterion.load")))
    assert "`centre` on rank 1" in finding.message


def test_fresh_noise_is_only_a_note(resume):
    result = resume(('torch.set_rng_state(saved["generator"])', "torch.manual_seed(7)"), n=1)
    assert_clean(result)
    assert [finding.severity for finding in result.findings] == ["note"]


def test_a_checkpoint_that_cannot_be_loaded(resume):
    (finding,) = resume(("    model.load_state", "    model.module.load_state"), n=1).findings
    assert "raised RuntimeError" in finding.message and "load_state_dict" in marked_line(finding)


@pytest.mark.parametrize(
    ("changes", "step", "words"),
    [
        (without("torch.save"), 4, "wrote no checkpoint in 24 steps"),
        ([('"last-0.pt"', '"other.pt"')], 4, "does not resume"),
        ([], 20, "try --resume-at 18"),
    ],
)
def test_nothing_to_compare_is_said_plainly(resume, changes, step, words):
    result = resume(*changes, step=step, n=1)
    assert (alarms(result), outcome(result)[0]) == ([], "skipped")
    assert words in outcome(result)[1]


def test_a_script_that_draws_nothing_need_not_restore_its_generator(resume):
    assert_clean(resume(("torch.nn.Dropout(), ", ""), *without("torch.set_rng_state")))
