"""`record` under two torchrun agents that share no folder, with a rank that fails once."""

import json
import os
import subprocess
import sys

from programs import program

from samerun._driver.launch.ranks import Port
from samerun._driver.records.reader import read_run

# A store of its own for each attempt, or the second would find the addresses of the first.
GROUP = """
attempt = len([name for name in os.listdir(".") if name == "failed"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store-{attempt}", rank=int(os.environ["RANK"]), world_size=2)
"""
FAIL_ONCE = "if not attempt:\n    dist.barrier()\n    open('failed', 'w').close()\n    os._exit(3)"


def test_two_nodes_and_an_elastic_restart(tmp_path):
    (tmp_path / "train.py").write_text(program(group=GROUP, epoch="pass", end=FAIL_ONCE))
    port = Port()
    port.release()
    samerun = [sys.executable, "-m", "samerun"]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=3",
        "--local-addr=127.0.0.1",
    ]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port.number}", "train.py"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*samerun, "record", "-o", f"records/{node}", "--", *torchrun], cwd=tmp_path, env=env)
        for node in "ab"
    ]
    assert [node.wait(timeout=600) for node in nodes] == [0, 0]

    report = subprocess.run([*samerun, "report", "--json", "result.json", "records"], cwd=tmp_path, check=False)
    assert report.returncode == 1
    assert [finding["code"] for finding in json.loads((tmp_path / "result.json").read_text())["findings"]] == [
        "repeated-order"
    ]
    run = read_run(tmp_path / "records")
    assert run.attempts > 1 and len(run.streams) == 2
    assert run.finished
