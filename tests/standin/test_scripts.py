"""A whole script, started cold, as a user starts it."""

import json
import os
import subprocess
import sys

import pytest
import torch

from samerun._agent.emulation import gpu
from samerun._core import jobs
from samerun._core.jobs import Job, StandIn

SPAWNING = """
import json, sys
from pathlib import Path
import torch
import torch.distributed as dist
from torch import nn


def work(gpu, gpus):
    dist.init_process_group("nccl", init_method=Path("store").absolute().as_uri(), world_size=gpus, rank=gpu)
    torch.cuda.set_device(gpu)
    torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2))
    net = nn.SyncBatchNorm.convert_sync_batchnorm(net).cuda(gpu).to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(net, device_ids=[gpu])
    images = torch.randn(32, 1, 4, 4)
    data = torch.utils.data.TensorDataset(images, (images.mean((1, 2, 3)) > 0).long())
    sampler = torch.utils.data.DistributedSampler(data)
    loader = torch.utils.data.DataLoader(data, 8, sampler=sampler, num_workers=1, pin_memory=True)
    criterion, losses = nn.CrossEntropyLoss().cuda(gpu), []
    for x, y in list(loader) * 15:
        loss = criterion(model(x.cuda(gpu, non_blocking=True)), y.cuda(gpu, non_blocking=True))
        net.zero_grad()
        loss.backward()
        for parameter in net.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.2)
        losses.append(loss.item())
    weights = [parameter.tolist() for parameter in net.parameters()]
    Path(f"rank{gpu}.json").write_text(json.dumps({"losses": losses, "weights": weights}))
    dist.barrier(device_ids=[gpu])
    dist.destroy_process_group()


if __name__ == "__main__":
    assert torch.cuda.is_available()
    gpus = int(sys.argv[1]) if sys.argv[1:] else torch.cuda.device_count()
    torch.multiprocessing.start_processes(work, args=(gpus,), nprocs=gpus, start_method=METHOD)
"""


def check_spawning(folder, gpus, method, variables, *args):
    script = folder / "train.py"
    script.write_text(SPAWNING.replace("METHOD", repr(method)))
    job = Job(stand_in=StandIn(gpus))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    base = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, **variables}
    environment = jobs.environment(job, base)
    run = subprocess.run([sys.executable, script, *args], cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(gpus)]
    assert all(rank["weights"] == ranks[0]["weights"] for rank in ranks)
    assert sum(ranks[0]["losses"][-2:]) < sum(ranks[0]["losses"][:2]) / 2


def test_script_that_starts_a_process_for_each_gpu(tmp_path):
    check_spawning(tmp_path, 2, "fork", {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="mapping missing GPUs onto real ones needs a real GPU")
def test_script_that_wants_more_gpus_than_there_are(tmp_path):
    check_spawning(tmp_path, 2, "spawn", {"CUDA_VISIBLE_DEVICES": "0"}, "2")


def test_installing_does_not_import_torch():
    job = Job(stand_in=StandIn(2), arithmetic="tf32")
    code = f"import sys; print({gpu.__name__!r} in sys.modules, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], env=jobs.environment(job, os.environ), text=True)
    assert output.split() == ["True", "False"]
