import pytest
from verdicts import alarms, assert_clean

from samerun._core.errors import SamerunError
from samerun._driver.launch import Command
from samerun._driver.launch.ranks import sampled

SCRIPT = """
import pathlib, random, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
if rank == 0:
    time.sleep(0.2)
    pathlib.Path("rows").write_text("5120")
dist.barrier()
seed = [random.randrange(1000)]
dist.broadcast_object_list(seed)
rows = torch.linspace(0, 1, int(pathlib.Path("rows").read_text()))[:, None]
sampler = DistributedSampler(rows, seed=seed[0])
loader = DataLoader(rows, batch_size=1024 // world, sampler=sampler)
checker = DataLoader(-rows[:1024], batch_size=512, sampler=DistributedSampler(rows[:1024], shuffle=False))
torch.manual_seed(rank)
layers = torch.nn.Linear(1, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4 * len(loader))
for epoch in range(4):
    sampler.set_epoch(epoch)
    for x in loader:
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
        scheduler.step()
model.eval()
with torch.no_grad():
    right = sum((model(x) < 100).float().mean() for x in checker) / len(checker)
dist.all_reduce(right)
assert right == world
"""
LARGE = {"n": 512, "max_processes": 8, "max_samples": 8000}


def script(*changes):
    source = SCRIPT
    for old, new in changes:
        assert old in source
        source = source.replace(old, new)
    return source


def test_a_correct_script_on_512_ranks(check_script):
    result = check_script(script(), **LARGE)
    assert_clean(result)
    assert (result.verdict, result.candidate.processes, result.candidate.samples) == ("unproven", 512, 4 * 5120)
    checks = {check.name: check for check in result.checks}
    for name in ("duplicate-samples", "repeated-order", "shared-noise", "global-batch-changed", "schedule-horizon"):
        assert checks[name].status == "passed"
    for name in ("replay", "unsynced-init", "unsynced-gradients", "missing-samples"):
        assert checks[name].status == "skipped" and "simulated" in checks[name].reason
    assert any("ranks 0, 1, 511 ran in a simulated group" in notice for notice in result.notices)


def test_faults_show_on_the_sampled_ranks(check_script):
    faults = script(
        ("manual_seed(rank)", "manual_seed(0)"),
        ("sampler.set_epoch(epoch)", "pass"),
        ("4 * len(loader)", "4 * len(rows) // loader.batch_size"),
        ("dist.all_reduce(right)\nassert right == world", ""),
    )
    found = alarms(check_script(faults, **LARGE))
    assert found == ["repeated-order", "schedule-horizon", "shared-noise", "partial-evaluation"]


def test_a_set_up_that_needs_the_absent_ranks_accuses_nobody(check_script):
    """Every rank finds its own place among the gathered ranks, which a simulated gather gets wrong."""
    gather = "ranks = [None] * world\ndist.all_gather_object(ranks, rank)\n"
    place = gather + "sampler = DistributedSampler(rows, rank=ranks.index(rank), "
    result = check_script(script(("sampler = DistributedSampler(rows, ", place)), **LARGE)
    assert_clean(result)
    assert any("cannot be simulated" in notice for notice in result.notices)


def test_only_a_job_beyond_the_limit_is_sampled(check_script):
    chosen = [sampled(Command(("python",), {}, processes), 8).ranks for processes in (None, 8, 9)]
    assert chosen == [None, None, (0, 1, 8)]
    with pytest.raises(SamerunError, match="needs every rank"):
        check_script(script(), resume_at=3, **LARGE)
