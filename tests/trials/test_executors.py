import contextlib
import os
from pathlib import Path

import pytest

from samerun._core.errors import SamerunError
from samerun._driver.launch import Command
from samerun._driver.trials.executors import make_executor
from samerun._driver.trials.executors.local import Share, share_out
from samerun._driver.trials.setups import Setup

SIDES = ("sh score.sh {seed} 0", "sh score.sh {seed} -0.01", "--max-runs", 2)


def setups(*argv, processes=None):
    return [Setup("side", Command(argv, {}, processes))]


def test_cores_and_gpus_are_shared_out(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script, plain = setups("python", "a.py", processes=2), setups("python", "a.py")
    assert share_out(script, None, None, None) == [Share(4, None)] * 4
    assert len(share_out(setups("torchrun", "--nproc-per-node=8", "a.py"), None, None, None)) == 2
    for unknown in (("./train",), ("torchrun", "--nproc_per_node", "2", "--master_port", "29501", "a.py")):
        assert share_out(setups(*unknown), None, None, None) == [Share(16, None)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert share_out(script, None, None, None) == [Share(8, ("4", "5")), Share(8, ("6", "7"))]
    assert share_out(plain, None, None, None) == [Share(16, None)]
    assert [share.gpus for share in share_out(plain, None, None, 1)] == [("4",), ("5",), ("6",), ("7",)]
    with pytest.raises(SamerunError, match="more than the 4 GPUs"):
        share_out(plain, 3, None, 2)


def test_a_run_gets_its_share(compare, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    Path("a.py").write_text(
        "from os import environ as e\nprint('share', e['OMP_NUM_THREADS'] + e['CUDA_VISIBLE_DEVICES'])"
    )
    done = compare(
        "python a.py", "OMP_NUM_THREADS=5 python a.py", "--cores", 3, "--gpus", 1, "--max-runs", 2, metric="share"
    )
    assert [side["runs"][0]["value"] for side in done.json["sides"].values()] == [37, 57]


def test_slurm_s_local_executor_gives_the_same_runs_as_this_machine(compare):
    Path("score.sh").write_text('echo "$LOADED" >> workers.txt\n' + Path("score.sh").read_text())
    remote = compare(*SIDES, "--on", "slurm", "--slurm", "cluster=local", "--slurm", "setup=export LOADED=1")
    assert remote.json, remote.err
    assert Path("workers.txt").read_text().split() == ["1"] * 4
    local = compare(*SIDES)
    assert (remote.json["gap"], remote.json["interval"]) == (local.json["gap"], local.json["interval"])
    assert "made again, because --slurm setup has changed" in local.out


def test_ray_s_runs_get_the_study_s_variables_and_no_gpu_unasked(compare, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "")
    monkeypatch.setenv("HOME", str(Path.cwd()))  # Ray keeps a file there.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    line = 'echo "${RAY_RAYLET_PID:+ray},$EXPORTED,$CUDA_VISIBLE_DEVICES" >> workers.txt\n'
    Path("score.sh").write_text(line + Path("score.sh").read_text())
    with contextlib.closing(make_executor([], "ray")) as cluster:
        cluster.open()
        monkeypatch.setenv("EXPORTED", "later")
        remote = compare(*SIDES, "--on", "ray", "--jobs", 2)
    assert remote.json, remote.err
    assert Path("workers.txt").read_text().split() == ["ray,later,"] * 4
    local = compare(*SIDES, "--store", "local")
    assert (remote.json["gap"], remote.json["interval"]) == (local.json["gap"], local.json["interval"])
    assert "0 made now and 4 reused" in compare(*SIDES).out


def test_ray_s_dashboard_is_told_from_its_cluster(compare, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:8265")
    assert "or else to ray://127.0.0.1:10001" in compare(*SIDES, "--on", "ray").err


def test_slurm_says_when_it_is_not_there(compare, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs `sbatch`" in compare("/bin/sh score.sh", "/bin/sh score.sh", "--on", "slurm").err
