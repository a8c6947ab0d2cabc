"""Run a function on real gloo ranks, forked from a process that has already paid for its imports."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def run_script(script, folder):
    """What `script` handed to `save`. It gets a fresh interpreter, since pytest's has threads and cannot fork."""
    variables = {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, script], cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return pickle.loads((folder / "results.pickle").read_bytes())


def save(results):
    Path("results.pickle").write_bytes(pickle.dumps(results))


def on_ranks(count, function, *args):
    """Each rank's `function(*args)`."""
    folder = Path(tempfile.mkdtemp(dir=".")).resolve()
    port = multiprocessing.get_context("fork").SimpleQueue()

    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        store = dist.TCPStore("127.0.0.1", port.get() if rank else 0, count, rank == 0, wait_for_workers=False)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port))
        for _ in range(0 if rank else count - 1):
            port.put(store.port)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=300))
        (folder / str(rank)).write_bytes(pickle.dumps(function(*args)))
        dist.barrier()

    torch.set_num_threads(1)
    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]
