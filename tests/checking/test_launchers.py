"""Any launcher, and real repositories."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from programs import program
from verdicts import alarms, assert_clean, assert_names

from samerun._core.errors import SamerunError
from samerun._driver import checking
from samerun._driver.launch import script_command
from samerun._driver.launch.ranks import Port
from samerun._driver.settings import Settings

FORKED = """
import multiprocessing, sys, tempfile, torch, torch.distributed as dist
model = torch.nn.Linear(4, 1)
def work(rank, world, store):
    dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=world)
    model.bias.data += rank
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(4, 8, 4, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        model(x[rank::world]).square().mean().backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)
            p.grad /= world
        optimizer.step()
world = int(sys.argv[1])
with tempfile.TemporaryDirectory() as store:
    torch.multiprocessing.start_processes(work, (world, store), world, start_method="fork")
"""
ACCELERATED = """
import torch
from accelerate import Accelerator
accelerator = Accelerator()
torch.manual_seed(0)
model, loader = torch.nn.Linear(4, 1), torch.utils.data.DataLoader(torch.randn(32, 4), 8 // accelerator.num_processes)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1), loader)
for x in loader:
    optimizer.zero_grad()
    accelerator.backward(model(x).square().mean())
    optimizer.step()
"""
HYDRA = {
    "conf/config.yaml": "batch_size: {24/n}\nseed: 3\nname: run-${seed}\n",
    "project/__init__.py": "",
    "project/data.py": """
        import torch
        from torch.utils.data import DataLoader, DistributedSampler

        def make_loader(cfg):
            rows = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
            return DataLoader(rows, cfg.batch_size, sampler=DistributedSampler(rows))
        """,
    "project/engine.py": """
        import torch

        def fit(loader):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for epoch in range(2):
                for x in loader:
                    optimizer.zero_grad()
                    model(x).square().mean().backward()
                    optimizer.step()
            torch.save(model.state_dict(), "final.pt")
        """,
    "main.py": """
        import hydra
        import torch.distributed as dist
        from project import data, engine

        @hydra.main(config_path="conf", config_name="config", version_base=None)
        def main(cfg):
            dist.init_process_group("gloo")
            engine.fit(data.make_loader(cfg))

        main()
        """,
}


def test_torchrun(check_script):
    torchrun = "PYTHON -m torch.distributed.run --master-addr 127.0.0.1 --master-port 0 --rdzv-backend c10d"
    result = check_script(
        program(epoch="pass", group='dist.init_process_group("gloo") if "RANK" in os.environ else None'),
        reference="RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0 PYTHON train.py",
        candidate=f"{torchrun} --rdzv-endpoint 127.0.0.1:0 --nproc-per-node 2 train.py",
        replay=False,
    )
    assert_names(result, "repeated-order", "in loader")
    assert result.candidate.processes == 2


@pytest.mark.thorough
def test_accelerate_launch_starts_one_process_on_a_cpu_and_its_fix_two(check_script):
    def check(candidate):
        return check_script(ACCELERATED, reference="PYTHON train.py", candidate=candidate, replay=False)

    result = check("CUDA_VISIBLE_DEVICES= accelerate launch --num_processes 2 train.py")
    assert "--nproc-per-node 2" in assert_names(result, "not-distributed", "optimizer.step()").fix
    port = Port()
    launch = f"torchrun --nproc-per-node 2 --master-port {port.number}"
    result = check(f"ACCELERATE_USE_CPU=true GLOO_SOCKET_IFNAME=lo {launch} train.py")
    port.release()
    assert_clean(result)
    assert result.candidate.processes == 2


@pytest.mark.thorough
def test_accelerate_launch_for_gpus_that_are_not_there(check_script):
    def check(variables):
        port = Port()
        launch = f"accelerate launch --multi_gpu --num_processes 2 --main_process_port {port.number}"
        port.release()
        candidate = f"CUDA_VISIBLE_DEVICES= GLOO_SOCKET_IFNAME=lo {variables} {launch} train.py"
        return check_script(ACCELERATED, reference="PYTHON train.py", candidate=candidate, replay=False)

    assert "ACCELERATE_USE_CPU=true" in assert_names(check(""), "not-distributed", "optimizer.step()").fix
    assert_clean(check("ACCELERATE_USE_CPU=true"))


def test_a_model_that_is_built_before_a_fork(check_script):
    result = check_script(FORKED, reference="PYTHON train.py 1", candidate="PYTHON train.py 2", replay=False)
    assert_names(result, "unsynced-init", "Linear(4, 1)")


def test_a_hydra_project_with_its_batch_size_in_yaml(warm_launcher, tmp_path, monkeypatch):
    for name, text in HYDRA.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    monkeypatch.chdir(tmp_path)
    before = sorted(tmp_path.rglob("*.*"))
    commands = [script_command(["main.py", "hydra.job.chdir=true", "+note=${name}"], n) for n in (1, 2)]
    result = checking.check(*commands, Settings(templates=(tmp_path / "conf/config.yaml",)), launcher=warm_launcher)
    finding = assert_names(result, "repeated-order", "for x in loader")
    assert finding.location.file == str(tmp_path / "project/engine.py")
    assert result.checks[0].status == "passed"
    assert [path for path in sorted(tmp_path.rglob("*.*")) if path.suffix != ".pyc"] == before
    assert sys.executable in result.candidate.command


def test_inside_a_slurm_allocation_each_rank_gets_its_own_task_number(check_script, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "64"}.items():
        monkeypatch.setenv(name, value)
    group = "tasks, task = int(os.environ['SLURM_NTASKS']), int(os.environ['SLURM_PROCID'])\n"
    result = check_script(program(group=group + "dist.init_process_group('gloo', rank=task, world_size=tasks)"))
    assert (result.verdict, result.candidate.processes) == ("same", 2)


def test_several_checks_at_once_keep_apart(warm_launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def codes(number):
        (tmp_path / f"{number}.py").write_text(program(epoch="pass") if number % 2 else program())
        commands = [script_command([f"{number}.py"], n) for n in (1, 2)]
        return alarms(checking.check(*commands, Settings(replay=False), launcher=warm_launcher))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(codes, range(4))) == [[], ["repeated-order"]] * 2


def test_a_template_in_utf16_is_expanded(warm_launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "batch.txt").write_text("{8/n}", encoding="utf-16")
    (tmp_path / "train.py").write_text("raise SystemExit('batch ' + open('batch.txt', encoding='utf-16').read())")
    commands = [script_command(["train.py"], n) for n in (1, 2)]
    with pytest.raises(SamerunError, match="batch 8"):
        checking.check(*commands, Settings(templates=(tmp_path / "batch.txt",)), launcher=warm_launcher)
