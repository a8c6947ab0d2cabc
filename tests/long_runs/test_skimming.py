import pytest
from verdicts import alarms, assert_clean, assert_names, assert_same, marked_line

from samerun._driver.records.reader import read_run

SCRIPT = """
import itertools, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
x = torch.randn(ROWS, 4)
data, held_out = TensorDataset(x, x.sum(1, keepdim=True)), TensorDataset(torch.randn(64, 4), torch.randn(64, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=8 // world, sampler=sampler)
checker = DataLoader(held_out, batch_size=8, sampler=DistributedSampler(held_out, shuffle=False))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
total = 3 * len(loader)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda tick: min((tick + 1) / 50, 1 - tick / total))
done = 0
for epoch in range(3):
    sampler.set_epoch(epoch)
    model.train()
    for step, (x, y) in enumerate(loader):
        loss = torch.nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        optimizer.step()
        scheduler.step()
        if step % 1000 == 0:
            print(step, loss.item())
        # each step
    model.eval()
    error = torch.zeros(())
    with torch.no_grad():
        for x, y in checker:
            error += (model(x) - y).square().sum()
    dist.all_reduce(error)
    # each epoch
"""
LONG_HORIZON = ("total = 3 * len(loader)", "total = 3 * len(data) // (8 // world)")
QUICK = {"max_samples": 80, "replay": False}


def script(*changes, rows=800):
    source = SCRIPT.replace("ROWS", str(rows))
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    return source


def status(result, name):
    return next(check.status for check in result.checks if check.name == name)


def rates(folder):
    stream = read_run(folder).first
    return stream.skim, [(step.count, step.rates) for step in stream.steps]


def test_a_long_correct_run_is_the_same(check_script, tmp_path):
    result = check_script(script(rows=16_000), max_samples=80, keep=tmp_path / "kept")
    assert_same(result)
    assert (result.candidate.steps, result.candidate.samples, result.candidate.ending) == (6000, 48_000, "finished")
    assert any("candidate was skimmed from step 13 to 6,000" in notice for notice in result.notices)
    skim, recorded = rates(tmp_path / "kept/candidate")
    assert skim.leapt
    assert len(recorded) < 4000
    assert recorded == [(count, [0.01 * min((count + 1) / 50, 1 - count / 6000)]) for count, _ in recorded]


def test_late_faults_are_found(check_script):
    faults = LONG_HORIZON, ("    sampler.set_epoch(epoch)\n", ""), ("    dist.all_reduce(error)\n", "")
    result = check_script(script(*faults), **QUICK)
    assert {finding.code: marked_line(finding).split()[-1] for finding in result.findings} == {
        "repeated-order": "enumerate(loader):",
        "schedule-horizon": "total))",
        "partial-evaluation": "checker:",
    }


def test_a_leap_gives_the_rates_of_the_real_run(check_script, tmp_path):
    """With a scheduler that has memory, workers that read ahead, and a collective in the loop."""
    source = script(
        ("scheduler = torch", "scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total)  # "),
        ("sampler=sampler", "sampler=sampler, num_workers=1"),
        ("# each step", "dist.all_reduce(loss.detach())"),
        rows=480,
    )
    assert_clean(check_script(source, keep=tmp_path / "skimmed", **QUICK))
    check_script(source, n=1, keep=tmp_path / "real", max_samples=0, replay=False)
    (skim, skimmed), (none, real) = rates(tmp_path / "skimmed/candidate"), rates(tmp_path / "real/candidate")
    assert skim.leapt and none is None
    assert skimmed == real


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (("# each step", "done += 1; optimizer.param_groups[0]['lr'] /= 2 if done == 90 else 1"), 300),
        (("enumerate(loader)", "enumerate(itertools.islice(loader, 70))"), 210),
    ],
    ids=["a counter", "a slice"],
)
def test_a_loop_that_counts_for_itself_is_not_leapt(check_script, tmp_path, change, steps):
    result = check_script(script(change), n=1, keep=tmp_path / "kept", **QUICK)
    assert_clean(result)
    assert result.candidate.steps == steps
    assert not rates(tmp_path / "kept/candidate")[0].leapt


def test_a_schedule_by_hand_with_a_break_is_read(check_script):
    by_hand = ("scheduler.step()", "done += 1; optimizer.param_groups[0]['lr'] = 0.01 * (1 - done / total)")
    result = check_script(script(LONG_HORIZON, by_hand, ("# each step", "if done == 290: break")), **QUICK)
    assert_names(result, "schedule-horizon", "LambdaLR")


def test_early_stopping_is_not_taken_for_the_end(check_script):
    stalls = ("# each epoch", "if error == done: break\n    done = error")
    result = check_script(script(stalls, ("range(3)", "range(300)"), ("total = 3 *", "total = world * 300 *")), **QUICK)
    assert result.candidate.steps == 200
    assert status(result, "schedule-horizon") == "skipped"


def test_a_crash_while_skimming_accuses_nobody(check_script):
    result = check_script(script(("# each epoch", "assert rank == 0")), **QUICK)
    assert (alarms(result), status(result, "schedule-horizon")) == ([], "skipped")
    assert any("rank 1 raised AssertionError at train.py:" in notice for notice in result.notices)


def test_time_bounds_training_and_skimming(check_script):
    endless = script(("range(3)", "itertools.count()"), ("# each step", "done += rank"))
    result = check_script(endless, train_seconds=0.01, skim_seconds=0.3, replay=False)
    assert (alarms(result), result.candidate.ending, result.verdict) == ([], "stopped", "unproven")
    assert any("training is slow" in notice and "took over 0.3 s" in notice for notice in result.notices)


def test_an_optimizer_that_may_hide_a_schedule_stays_unchecked(check_script):
    own = ("optimizer = torch.optim.SGD", "class Own(torch.optim.SGD): pass\noptimizer = Own")
    result = check_script(script(own), n=1, **QUICK)
    assert [status(result, name) for name in ("schedule-horizon", "repeated-order")] == ["skipped", "passed"]


@pytest.mark.parametrize(("parts", "codes"), [("8 // world * world", []), ("7 // world * world", ["missing-samples"])])
def test_a_stream_that_ends_while_it_is_skimmed_is_counted(check_script, parts, codes):
    stream = f"""
class Parts(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.full((4,), n / 1e5), torch.zeros(1)) for n in range(rank, 7000 * ({parts}), world))
loader = DataLoader(Parts(), batch_size=1000 // world)
"""
    changes = ("checker =", f"{stream}checker ="), ("3 * len(loader)", "1e9"), ("range(3)", "range(1)")
    assert alarms(check_script(script(*changes), **QUICK)) == codes
