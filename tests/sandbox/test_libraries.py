import http.server
import importlib.util
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from samerun.launch import Launcher, script_command

SCRIPTS = Path(__file__).parent / "scripts"


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.fixture
def server():
    """Serves one file as the Hub would, and lists the requests that it got."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append((self.command, self.path))
            self.send_response(200 if self.path.startswith("/me/base/resolve/") else 404)
            for header in (("X-Repo-Commit", "a" * 40), ("ETag", '"b"'), ("Content-Length", "2")):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b"{}")

        do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_native_writers_in_a_warm_interpreter(project):
    """Warm is the harder case: the libraries have taken their references before the sandbox is installed."""
    for name in ("scripted.pt", "tensor.bin", "array.bin", "array.npy", "array.txt", "sample.png", "trace.json"):
        project.write(name, "original")
    safetensors.numpy.save_file({"w": np.zeros(4)}, project.folder / "model.safetensors")
    before = project.snapshot()
    with Launcher() as launcher:
        command = script_command([str(SCRIPTS / "torch_writers.py")], 1)
        running = launcher.start(command, project.job(), logs=project.root / "logs", cwd=project.folder)
        while not running.done():
            time.sleep(0.05)
    assert running.output(0, 1) == "warm", running.output(0)
    assert project.snapshot() == before


def test_trainer_saves_to_the_overlay_and_uploads_nothing(project, server):
    for name in ("tokenizer.json", "model.safetensors", "vocab.json", "checkpoint-1/model.safetensors"):
        project.write(f"checkpoints/{name}", "original")
    cache = project.root / "new/cache"
    env = {"HF_ENDPOINT": server.url, "NO_PROXY": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    assert project.run(SCRIPTS / "hub_and_trainer.py", cache, env=env).endswith("finished")
    assert {method for method, path in server.requests} == {"HEAD", "GET"}
    assert not [path for method, path in server.requests if "model" in path]
    assert [path.read_text() for path in cache.glob("models--me--base/snapshots/*/config.json")] == ["{}"]


@needs("pyarrow", "h5py", "cv2")
def test_other_native_writers(project):
    for name in ("t.parquet", "t.feather", "t.csv", "t.arrow", "t.stream", "t.h5", "t.png"):
        project.write(name, "original")
    project.run(
        """
        import cv2, h5py, numpy, pyarrow as pa, pyarrow.csv, pyarrow.feather, pyarrow.parquet
        table = pa.table({"a": [1, 2]})
        pa.parquet.write_table(table, "t.parquet")
        pa.feather.write_feather(table, "t.feather")
        pa.csv.write_csv(table, "t.csv")
        with pa.ipc.new_file("t.arrow", table.schema) as writer:
            writer.write(table)
        with pa.OSFile("t.stream", "wb") as sink, pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
        assert table == pa.parquet.read_table("t.parquet") == pa.feather.read_table("t.feather")
        assert table == pa.csv.read_csv("t.csv") == pa.ipc.open_file("t.arrow").read_all()
        assert table == pa.ipc.open_stream(pa.memory_map("t.stream")).read_all()
        for mode, name in (("w", "a"), ("a", "b")):
            with h5py.File("t.h5", mode) as file:
                file[name] = 1
        assert list(h5py.File("t.h5")) == ["a", "b"]
        assert cv2.imwrite("t.png", numpy.zeros((2, 3), "uint8")) and cv2.imread("t.png").shape == (2, 3, 3)
        """
    )


ONLY_LOOPBACK = """
import os, sys
def refuse(event, args):
    host = args[0] if event == "socket.getaddrinfo" else args[1][0] if event == "socket.connect" else "127.0.0.1"
    if host != "127.0.0.1":
        print("tried to reach", host, flush=True)
        os._exit(1)
sys.addaudithook(refuse)
url = sys.argv[1]
"""
TRACKERS = {
    "wandb": "wandb.login(key='k' * 40, host=url); wandb.init(mode='online'); wandb.log({'a': 1}); wandb.finish()",
    "mlflow": "mlflow.set_tracking_uri(url); mlflow.set_experiment('e'); mlflow.log_metric('a', 1); "
    "mlflow.MlflowClient(url).create_experiment('f')",
    "comet_ml": "comet_ml.Experiment('key').log_metric('a', 1); comet_ml.start('key', online=True).log_metric('a', 1)",
    "clearml": "clearml.Task.set_offline(False); clearml.Task.init('p', 't').get_logger().report_text('a')",
    "neptune": "neptune.init_run(project='a/b', mode='async')['a'].append(1)",
    "swanlab": "swanlab.login('key', host=url); swanlab.init(mode='cloud'); swanlab.log({'a': 1}); swanlab.finish()",
}
ADDRESSES = ("WANDB_BASE_URL", "COMET_URL_OVERRIDE", "CLEARML_API_HOST", "SWANLAB_API_HOST", "MLFLOW_TRACKING_URI")


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in TRACKERS])
def test_a_tracker_sends_nothing(name, project, server):
    project.run(f"{ONLY_LOOPBACK}import {name}\n{TRACKERS[name]}", server.url, env=dict.fromkeys(ADDRESSES, server.url))
    assert server.requests == []
