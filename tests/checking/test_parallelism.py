"""Ranks are compared within their own data-parallel group, so other kinds of parallelism raise no false alarm."""

import pytest
from programs import PARTS, lines, program
from verdicts import assert_clean, assert_names, assert_same

from samerun import checking
from samerun.launch import script_command
from samerun.settings import Settings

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
    "torch.compile": (2, {"wrap": "model = torch.compile(DDP(net))"}),
}


@pytest.mark.parametrize(("n", "parts"), PROVED.values(), ids=PROVED)
def test_it_is_proved(check_script, n, parts):
    assert_same(check_script(program(seed=IMPORTS, **parts), n=n))


def test_pipeline_stages_raise_no_alarm(check_script):
    step = "schedule.step(*[x] * (rank == 0), target=y if rank == world - 1 else None)"
    parts = {"loader": WHOLE_BATCH, "wrap": PIPELINE, "loss": "", "backward": f"optimizer.zero_grad()\n{step}"}
    result = check_script(program(seed=IMPORTS, **parts))
    assert_clean(result)
    assert "pipeline" in result.checks[0].reason


def test_a_reference_of_several_processes(warm_launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(program(loss=PARTS["loss"] + " / world"))
    result = checking.check(*(script_command(["train.py"], n) for n in (2, 4)), Settings(), launcher=warm_launcher)
    assert "1/2 of" in assert_names(result, "gradient-scale", "cross_entropy").message
