"""Ranks are compared within their own data-parallel group, so other kinds of parallelism raise no false alarm."""

import pytest
from programs import AVERAGE_BY_HAND, PARTS, lines, program
from verdicts import assert_clean, assert_names, assert_same

from samerun._driver import checking
from samerun._driver.launch import script_command
from samerun._driver.settings import Settings

IMPORTS = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
torch.manual_seed(7)
"""
SPLIT = 'parallelize_module(net, {}, {{"0": ColwiseParallel(), "2": RowwiseParallel()}})'
WHOLE_BATCH = "sampler = DistributedSampler(dataset, 1, 0)\nloader = DataLoader(dataset, 24, sampler=sampler)"
PIPELINE = """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
model = net if world == 1 else nn.Sequential(*[net[:2], net[2:]][rank])
schedule = ScheduleGPipe(PipelineStage(model, rank, world, torch.device("cpu")), 2, loss_fn=F.cross_entropy)
"""

PROVED = {
    "FSDP2": (2, {"wrap": 'model = fully_shard(net, mesh=init_device_mesh("cpu", (world,)))'}),
    "FSDP2 with shards that start equal": (
        2,
        {
            "net": "net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))\n"
            "for p in net.parameters():\n    p.data = p.data[: len(p) // 2].repeat(2, *[1] * (p.dim() - 1))",
            "wrap": 'model = fully_shard(net, mesh=init_device_mesh("cpu", (world,)))',
        },
    ),
    "HSDP": (
        4,
        {
            "wrap": 'mesh = init_device_mesh("cpu", (world // 2 or 1, min(world, 2)), mesh_dim_names=("a", "b"))\n'
            "model = fully_shard(net, mesh=mesh)"
        },
    ),
    "tensor parallelism": (
        2,
        {"loader": WHOLE_BATCH, "wrap": "model = " + SPLIT.format('init_device_mesh("cpu", (world,))')},
    ),
    "tensor parallelism inside FSDP2": (
        4,
        {
            "loader": """
            mesh = init_device_mesh("cpu", (world // 2 or 1, min(world, 2)), mesh_dim_names=("data", "tensor"))
            sampler = DistributedSampler(dataset, mesh["data"].size(), mesh["data"].get_local_rank())
            loader = DataLoader(dataset, 24 // mesh["data"].size(), sampler=sampler)
            """,
            "wrap": lines(SPLIT.format('mesh["tensor"]'), 'model = fully_shard(net, mesh=mesh["data"])'),
        },
    ),
    "ZeroRedundancyOptimizer": (
        2,
        {
            "optimizer": "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n"
            "optimizer = Zero(model.parameters(), torch.optim.Adam, lr=0.01)"
        },
    ),
}


@pytest.mark.parametrize(("n", "parts"), PROVED.values(), ids=PROVED)
def test_it_is_proved(check_script, n, parts):
    assert_same(check_script(program(seed=IMPORTS, **parts), n=n))


def test_pipeline_stages_raise_no_alarm(check_script):
    step = "schedule.step(*[x] * (rank == 0), target=y if rank == world - 1 else None)"
    parts = {"loader": WHOLE_BATCH, "wrap": PIPELINE, "loss": "", "backward": f"optimizer.zero_grad()\n{step}"}
    result = check_script(program(seed=IMPORTS, **parts))
    assert_clean(result)
    assert "only the candidate may be" in result.checks[0].reason


@pytest.mark.thorough
def test_a_reference_of_several_processes(warm_launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(program(loss=PARTS["loss"] + " / world"))
    result = checking.check(*(script_command(["train.py"], n) for n in (2, 4)), Settings(), launcher=warm_launcher)
    assert "1/2 of" in assert_names(result, "gradient-scale", "cross_entropy").message


ONE_GROUP = "model = " + SPLIT.format('init_device_mesh("cpu", (world,))')
WITH_DROPOUT = "net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 8), nn.Dropout(0.2), nn.Linear(8, 3))"
SEED_BY_RANK = "torch.manual_seed(rank)"
OWN_ORDER = WHOLE_BATCH.replace("1, 0)", "1, 0, seed=rank)")
UNSHARED = {
    "samples": ({"loader": OWN_ORDER}, "DataLoader(", "different samples"),
    "weights": ({"net": lines(SEED_BY_RANK, WITH_DROPOUT)}, "nn.Sequential", "different weights"),
    "noise before a split": (
        {"wrap": lines(ONE_GROUP, SEED_BY_RANK), "loss": "loss = F.cross_entropy(model(F.dropout(x, 0.1)), y)"},
        "manual_seed(rank)",
        "different values",
    ),
    "noise after it": (
        {"net": WITH_DROPOUT, "wrap": lines(ONE_GROUP, SEED_BY_RANK)},
        "manual_seed(rank)",
        "different values",
    ),
}


@pytest.mark.parametrize(("parts", "line", "words"), UNSHARED.values(), ids=UNSHARED)
def test_what_a_tensor_parallel_group_must_share(check_script, parts, line, words):
    source = program(**{"seed": IMPORTS, "loader": WHOLE_BATCH, "wrap": ONE_GROUP, **parts})
    assert words in assert_names(check_script(source, replay=False), "tensor-parallel-mismatch", line).message


BY_ROWS = """
from torch.distributed.tensor import Shard
plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
model = parallelize_module(net, init_device_mesh("cpu", (world,)), plan)
"""
SHARED = {
    "one seed": {"loader": WHOLE_BATCH, "net": WITH_DROPOUT, "wrap": ONE_GROUP},
    "a broadcast batch": {
        "loader": OWN_ORDER,
        "wrap": ONE_GROUP,
        "loss": lines("dist.broadcast(x, 0), dist.broadcast(y, 0)", PARTS["loss"]),
    },
    "sharded rows": {"wrap": BY_ROWS, "loss": PARTS["loss"] + " / world"},
}


@pytest.mark.parametrize("parts", SHARED.values(), ids=SHARED)
def test_a_tensor_parallel_group_that_agrees_is_proved(check_script, parts):
    assert_same(check_script(program(seed=IMPORTS, **parts)))


IN_PAIRS = "pairs = init_device_mesh('cpu', (world // 2 or 1, min(world, 2)), mesh_dim_names=('across', 'within'))"
DDP_IN_PAIRS = lines(IN_PAIRS, "model = DDP(net, process_group=pairs.get_group('within'))")


@pytest.mark.parametrize(
    ("wrap", "line"),
    [(DDP_IN_PAIRS, "DDP(net"), (lines(IN_PAIRS, "model = fully_shard(net, mesh=pairs['within'])"), "fully_shard(net")],
    ids=["DDP", "FSDP2"],
)
def test_a_wrapper_that_covers_only_some_ranks(check_script, tmp_path, wrap, line):
    result = check_script(program(seed=IMPORTS, wrap=wrap), n=4, replay=False, keep=tmp_path / "kept")
    assert_names(result, "unsynced-gradients", line)
    # Without a reference, the groups may be folds or islands.
    alone = checking.report([tmp_path / "kept/candidate"], Settings())
    assert_clean(alone)
    assert any("only a reference tells" in check.reason for check in alone.checks)


def test_groups_that_are_then_averaged_by_hand_are_proved(check_script):
    across = AVERAGE_BY_HAND.replace("(p.grad)", "(p.grad, group=pairs.get_group(0))").replace("world", "pairs.size(0)")
    assert_same(check_script(program(seed=IMPORTS, wrap=DDP_IN_PAIRS, backward=lines(PARTS["backward"], across)), n=4))
