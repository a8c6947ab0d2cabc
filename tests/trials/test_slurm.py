"""The real submitit and its real jobs, under small stand-ins for SLURM's commands."""

import contextlib
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

from samerun._core.errors import SamerunError
from samerun._driver.launch import parse_command
from samerun._driver.trials.executors import make_executor
from samerun._driver.trials.metrics import Metric
from samerun._driver.trials.runner import Runner
from samerun._driver.trials.setups import Setup

COMMANDS = {
    "sbatch": """cp "$1" "$CLUSTER/script"; echo RUNNING > "$CLUSTER/$$"
        export SLURM_JOB_ID=$$ SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 SLURM_CPUS_PER_TASK=3
        { bash "$CLUSTER/script"; rm "$CLUSTER/requeue" && bash "$CLUSTER/script"; echo CANCELLED > "$CLUSTER/$$"
        } > "$CLUSTER/output" 2>&1 &
        echo "Submitted batch job $$" """,
    "srun": 'while [ "$2" != -u ]; do shift; done; echo $$ > "$CLUSTER/task"; exec "$@"',
    "sacct": "",
    "squeue": 'cat "$CLUSTER/${4#--jobs=}"',
    "scancel": "",
}
# Like Lightning, it ends in good order when it is told to.
SCRIPT = """\
import os, signal, sys, time
leftovers = len(os.listdir(os.environ["SAMERUN_OUT"])) + os.path.exists("last.ckpt")
for name in (os.environ["SAMERUN_OUT"] + "/checkpoint", "last.ckpt"):
    open(name, "w").close()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("score: -1")))
if os.path.exists(bytes.fromhex(sys.argv[1])):
    print("waiting")
    time.sleep(1000)
seen = sorted(name for name in os.environ if name.startswith(("SLURM", "SUBMITIT")))
print("score:", leftovers + int(os.environ.get("LOADED", 0)), "with", *seen)
"""


@pytest.fixture
def cluster(project, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cluster")
    for name, text in COMMANDS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("CLUSTER", str(folder))
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    Path("train.py").write_text(SCRIPT)
    return folder


def run(cluster, *options):
    setup = Setup("side", parse_command(f"python train.py {bytes(cluster / 'hold').hex()} --password made-up"))
    slurm = [option.split("=", 1) for option in options]
    with Runner(Metric("score"), make_executor([setup], "slurm", slurm=slurm)) as runner:
        return runner.run(setup, 1)


@contextlib.contextmanager
def interrupted(cluster):
    """As SLURM does it: every process of the job gets the signal, in no order."""

    def interrupt():
        while not any("waiting" in log.read_text() for log in Path().glob(".samerun/trials/*/seed-1/logs/0.log")):
            time.sleep(0.05)
        (cluster / "hold").unlink()
        task = psutil.Process(int((cluster / "task").read_text()))
        for process in reversed([task, *task.children(recursive=True)]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGTERM)
            time.sleep(0.02)

    (cluster / "hold").touch()
    (thread := threading.Thread(target=interrupt, daemon=True)).start()
    yield
    thread.join()


def test_a_cancelled_job_is_not_stored_and_the_next_sees_no_ranks_of_slurm_s(cluster):
    with interrupted(cluster), pytest.raises(SamerunError, match=r"ended with no result \(CANCELLED\)"):
        run(cluster)
    options = [
        "setup=export LOADED=4 HF_TOKEN=made-up-2",
        "setup=LOADED=$((LOADED + 1))",
        "exclusive=true",
        "mem_gb=1.5",
    ]
    outcome = run(cluster, *options, "additional_parameters=mail-type=END", "srun_args=--mpi none")
    assert (outcome.value, outcome.stored) == (5, False)
    assert (outcome.folder / "logs/0.log").read_text().endswith("with SLURM_CPUS_PER_TASK\n")
    script = (cluster / "script").read_text()
    assert all(part in script for part in ("--exclusive\n", "--mem=1536MB", "--mail-type=END", "--mpi none"))
    assert not any(b"made-up" in path.read_bytes() for path in Path(".samerun").rglob("*") if path.is_file())


def test_a_requeued_job_starts_from_nothing(cluster):
    (cluster / "requeue").touch()
    with interrupted(cluster):
        outcome = run(cluster)
    assert outcome.value == 0
    assert (outcome.folder.with_name("old-1-seed-1") / "out/checkpoint").exists()


@pytest.mark.parametrize(
    ("option", "message"),
    [("nodes=2", "one task on one node"), ("colour=red", "Unknown argument 'colour'"), ("mem_gb=lots", "mem_gb")],
)
def test_an_option_that_cannot_work_is_named(cluster, option, message):
    with pytest.raises(SamerunError, match=message):
        run(cluster, option)
