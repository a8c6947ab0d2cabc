"""Run a test in processes of its own, with a job installed, since installing one cannot be undone.

They are forked from one interpreter that has imported torch, which spares each test that cost.
"""

import atexit
import functools
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from samerun._agent.start import install
from samerun._core.jobs import VARIABLE, Job, encode, job_in

_INSIDE = "SAMERUN_ISOLATED_TEST"
_PATIENCE_SECONDS = 600


def isolated(job=None, *, ranks=1, imports=()):
    """The test's parameters must be JSON. It runs in an empty folder, as `ranks` processes of one world."""

    def decorate(test):
        if _INSIDE in os.environ:
            return test

        @functools.wraps(test)
        def run(**parameters):
            with tempfile.TemporaryDirectory() as folder:
                request = [
                    test.__code__.co_filename,
                    test.__name__,
                    parameters,
                    encode(job or Job()),
                    ranks,
                    imports,
                    folder,
                ]
                print(json.dumps(request), file=_server().stdin, flush=True)
                status = _server().stdout.readline().strip()
                assert status == "0", Path(folder, "log").read_text()

        return run

    return decorate


def rank():
    return int(os.environ["RANK"])


def join_world(backend, **options):
    import torch.distributed

    world = int(os.environ["WORLD_SIZE"])
    store = Path("store").absolute().as_uri()
    torch.distributed.init_process_group(backend, init_method=store, rank=rank(), world_size=world, **options)


def from_every_rank(value):
    import torch.distributed

    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


@functools.cache
def _server():
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {_INSIDE: "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "HF_HUB_OFFLINE": "1"}
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **variables, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    server = subprocess.Popen(
        [sys.executable, "-P" if sys.version_info >= (3, 11) else "-s", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
    )
    atexit.register(server.communicate)
    return server


def _fork(work, *args):
    if child := os.fork():
        return child
    status = 1
    try:
        signal.alarm(_PATIENCE_SECONDS)
        status = work(*args) or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _run(file, name, parameters, job, ranks, imports, folder):
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    install(job_in({VARIABLE: job}))
    for module in imports:
        importlib.import_module(module)
    test = functools.partial(runpy.run_path(file)[name], **parameters)
    if ranks == 1:
        return test()
    running = {_fork(_run_rank, test, index, ranks) for index in range(ranks)}
    while running:
        child, status = os.wait()
        running.discard(child)
        if status:
            for other in running:
                os.kill(other, signal.SIGKILL)
            return 1
    return 0


def _run_rank(test, index, ranks):
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    test()


if __name__ == "__main__":
    for module in ("pytest", "torch", "torch._dynamo"):
        importlib.import_module(module)
    for line in sys.stdin:
        print(os.waitpid(_fork(_run, *json.loads(line)), 0)[1], flush=True)
