"""Scripts with a fixed seed, on real process groups."""

import json
from pathlib import Path

from samerun._driver.launch import parse_command
from samerun._driver.trials.executors import make_executor
from samerun._driver.trials.metrics import Metric
from samerun._driver.trials.runner import Runner
from samerun._driver.trials.setups import Setup

DRAWS = """
import json, os, random, sys
import numpy as np
import torch
import torch.distributed as dist
from torch import manual_seed
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
rank, drawn = dist.get_rank(), {}
manual_seed(42), np.random.seed(seed=42), random.seed(42)
drawn.update(torch=torch.rand(1).item(), numpy=np.random.rand(), random=random.random())
torch.manual_seed(torch.initial_seed())
assert torch.rand(1).item() == drawn["torch"]
torch.random.manual_seed(42 + rank)
drawn["per rank"] = torch.rand(1).item()
drawn["data"] = [torch.rand(1, generator=torch.Generator().manual_seed(1)).item(), np.random.default_rng(1).random()]
drawn["sampler"] = list(DistributedSampler(range(20), 1, 0))
order = torch.Generator().manual_seed(3)
epochs = [[int(i) for i in DataLoader(range(20), shuffle=True, generator=order)] for _ in range(2)]
assert epochs[0] != epochs[1]
drawn["loader"] = epochs[0]
with open(f"{os.environ['SAMERUN_OUT']}/{rank}.drawn", "w") as file:
    json.dump(drawn, file)
for epoch in range(2):
    print(f"epoch {epoch}: accuracy {drawn['torch'] + epoch}")
dist.destroy_process_group()
"""

FIXED_PORT = """
import os, sys
import torch.distributed as dist

own = int(os.environ["MASTER_PORT"])
dist.init_process_group("gloo", "tcp://127.0.0.1:12355", rank=0, world_size=1)
store = dist.distributed_c10d._get_default_store()
while hasattr(store, "underlying_store"):
    store = store.underlying_store
print("moved", int(store.port == own))
"""


def test_reseeding_keeps_which_ranks_share_a_seed_and_leaves_the_data_alone(trials):
    Path("train.py").write_text(DRAWS)
    done = trials("-n", 2, "--metric", "accuracy", "--max-runs", 2, "--warm", "train.py")
    assert (done.json["gap"], done.json["unseeded"], done.json["curve_axis"]) == (0, [], "epochs"), done.err
    (first, other_rank), (second, _) = (
        [json.loads(Path(run["folder"], "out", f"{rank}.drawn").read_text()) for rank in (0, 1)]
        for run in done.json["sides"]["candidate"]["runs"]
    )
    assert [name for name in first if first[name] != other_rank[name]] == ["per rank"]
    assert [name for name in first if first[name] == second[name]] == ["data"]


def test_a_cold_script_is_reseeded_and_its_fixed_port_becomes_the_run_s_own(project):
    Path("train.py").write_text(f"{FIXED_PORT}\nimport torch\nassert torch.manual_seed(42).initial_seed() != 42")
    setup = Setup("spawning", parse_command("GLOO_SOCKET_IFNAME=lo python train.py"))
    with Runner(Metric("moved"), make_executor([setup])) as runner:
        outcome = runner.run(setup, 1)
    assert outcome.value == 1, outcome.detail
