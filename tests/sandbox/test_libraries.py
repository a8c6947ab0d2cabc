import http.server
import importlib.util
import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from samerun._driver.launch import overlays

SCRIPTS = Path(__file__).parent / "scripts"


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.fixture
def server():
    """Serves one file as the Hub would, and a user as W&B would, and lists the requests that it got."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            server.requests.append((self.command, self.path))
            server.bodies.append(body)
            self.answer = b'{"data": {"viewer": {"id": "1", "entity": "me"}}}' if self.path == "/graphql" else b"{}"
            self.send_response(200 if self.path.startswith(("/me/base/resolve/", "/graphql")) else 404)
            for header in (("X-Repo-Commit", "a" * 40), ("ETag", '"b"'), ("Content-Length", len(self.answer))):
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.answer)

        do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.bodies, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


@pytest.mark.on("namespace", "landlock")
def test_native_writers_in_a_warm_interpreter(project):
    """Warm is the harder case: the libraries have taken their references before the sandbox is installed."""
    for name in ("scripted.pt", "tensor.bin", "array.bin", "array.npy", "array.txt", "sample.png", "trace.json"):
        project.write(name, "original")
    safetensors.numpy.save_file({"w": np.zeros(4)}, project.folder / "model.safetensors")
    [(code, output)] = project.launch([sys.executable, SCRIPTS / "torch_writers.py"], 1)
    assert (code, output.splitlines()[-1]) == (0, "warm"), output


@pytest.mark.on("python")
def test_trainer_saves_to_the_overlay_and_uploads_nothing(project, server):
    for name in ("tokenizer.json", "model.safetensors", "vocab.json", "checkpoint-1/model.safetensors"):
        project.write(f"checkpoints/{name}", "original")
    env = {"HF_ENDPOINT": server.url, "NO_PROXY": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    assert "finished" in project.run(SCRIPTS / "hub_and_trainer.py", env=env).splitlines()
    assert server.requests == []


def test_downloads_fill_the_real_caches_and_a_save_there_changes_nothing(project, server):
    home, named = project.home / "hf", project.root / "new/cache"
    env = {"HF_ENDPOINT": server.url, "NO_PROXY": "127.0.0.1", "HF_HOME": str(home)}
    (home / "mine").mkdir(parents=True)
    (home / "mine/model.bin").write_text("the user's")
    source = """
        import os, sys
        from huggingface_hub import hf_hub_download
        kept, named = (hf_hub_download("me/base", "config.json", cache_dir=cache) for cache in (None, sys.argv[1]))
        assert open(kept).read() == open(named).read() == "{}"
        hf_hub_download("me/base", "config.json", local_dir="base")
        spoiled = [kept, named][int(sys.argv[2]):]
        for path in ("mine/model.bin", "hub/mine.bin", os.path.dirname(kept) + "/mine.bin", *spoiled):
            with open(os.path.join(os.environ["HF_HOME"], path), "w") as file:
                file.write("saved")
        """
    expected = {"mine/model.bin": "the user's", f"hub/models--me--base/snapshots/{'a' * 40}/config.json": "{}"}
    # The first run spoils one of its downloads, and the second one the real file that the first has left.
    for run, arguments in enumerate(["1", "0"]):
        project.run(source, named, arguments, env=env, overlay=f"run-{run}")
        overlays.discard(project.root / f"run-{run}")
        files = [path for path in home.rglob("*") if path.suffix == ".bin" or path.name == "config.json"]
        assert {str(path.relative_to(home)): path.read_text() for path in files} == expected
        assert not [path for path in named.glob("*/snapshots/*/*") if path.exists()]


@pytest.mark.on("landlock")
def test_only_the_hubs_reading_calls_go_out(project, server):
    project.run(
        """
        import contextlib, huggingface_hub as hub, requests, sys
        hub.restart_space("me/space"), hub.request_space_hardware("me/space", "t4-small"), hub.unlike("me/model")
        hub.cancel_job(job_id=hub.HfApi().run_job(image="python", command=["true"]).id)
        hub.pause_inference_endpoint("mine"), hub.grant_access("me/model", "you"), hub.sync_bucket(".", "hf://buckets/me/b")
        try:
            sys.exit(hub.HfApi().delete_repo.__wrapped__(hub.HfApi(), "me/model"))
        except RuntimeError as error:
            assert "samerun refused a DELETE request of huggingface_hub" in str(error)
        for reading in (lambda: hub.model_info("me/asked"), lambda: hub.get_paths_info("me/asked", "a")):
            with contextlib.suppress(hub.errors.HfHubHTTPError):
                reading()
        requests.post(sys.argv[1] + "/the-scripts-own")
        """,
        server.url,
        env={"HF_ENDPOINT": server.url, "NO_PROXY": "127.0.0.1"},
    )
    asked = [("GET", "/api/models/me/asked"), ("POST", "/api/models/me/asked/paths-info/main")]
    assert server.requests == [*asked, ("POST", "/the-scripts-own")]


@pytest.mark.on("landlock")
def test_no_request_changes_a_store_or_another_service(project, server):
    """The test's server is the proxy for every other host."""
    source = """
        import asyncio, smtplib, sys, urllib.request
        import aiohttp, fsspec, requests
        url, proxy = sys.argv[1], {"http": sys.argv[1]}
        async def put():
            async with aiohttp.ClientSession(url) as session:
                await session.put("/bucket/last.pt", data=b"new")
        for action in (
            lambda: requests.delete(url + "/bucket/last.pt"),
            lambda: urllib.request.urlopen(urllib.request.Request(url + "/bucket/last.pt", b"new", method="PUT")),
            lambda: asyncio.run(put()),
            lambda: fsspec.filesystem("http").put_file(__file__, url + "/bucket/last.pt", method="post"),
            lambda: requests.post("http://hooks.invalid/a-secret", proxies=proxy),
            lambda: smtplib.SMTP().sendmail("me", "me", "done"),
            lambda: requests.get("http://data.invalid/train.csv", proxies=proxy),
            lambda: requests.post("http://judge.invalid/v1/chat/completions", proxies=proxy),
            lambda: requests.post("http://trusted.invalid/score", proxies=proxy),
        ):
            try:
                action()
            except RuntimeError as error:
                assert "a-secret" not in str(error)
                print(str(error).rpartition("SAMERUN_TRUST=")[2])
        """
    output = project.run(source, server.url, env={"NO_PROXY": "127.0.0.1", "SAMERUN_TRUST": "trusted.invalid"})
    assert output.split() == ["127.0.0.1"] * 4 + ["hooks.invalid", "smtplib"]
    assert [path.split("/")[2] for _, path in server.requests] == ["data.invalid", "judge.invalid", "trusted.invalid"]


@pytest.mark.on("namespace", "landlock")
def test_no_program_changes_a_store_or_a_queue(project):
    for name in ("aws", "curl", "git", "rsync", "sbatch", "scontrol"):
        project.write(f"bin/{name}", f'#!/bin/sh\necho {name} "$@"\n').chmod(0o755)
    refused = ["aws s3 sync . s3://b", "sh -c 'git -C . push'", "rsync -a . host:runs", "scontrol requeue 7"]
    refused += ["curl -d a=1 site", "curl -sSX POST site"]
    allowed = ["git rev-parse HEAD", "rsync -a a b", "scontrol show hostnames", "sbatch job", "curl -sSLofile.dat site"]
    source = """
        import subprocess, sys
        for line in sys.argv[1:]:
            done = subprocess.run(line, shell=True, capture_output=True, text=True)
            print(done.stdout.strip() or done.stderr.partition(",")[0])
        """
    env = {"PATH": f"{project.folder}/bin:/usr/bin:/bin", "SAMERUN_TRUST": "sbatch"}
    said = [f"samerun refused this call of {name}" for name in ("aws", "git", "rsync", "scontrol", "curl", "curl")]
    assert project.run(source, *refused, *allowed, env=env).splitlines() == [*said, *allowed]


@needs("pyarrow", "h5py", "cv2")
@pytest.mark.on("landlock", "python")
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


@needs("lmdb", "pyarrow")
def test_lmdb_and_partitioned_parquet_work_in_a_namespace_and_are_refused_elsewhere(project):
    import lmdb

    with lmdb.open(str(project.folder / "store")) as store, store.begin(write=True) as change:
        change.put(b"key", b"the user's")
    project.write("table/part=1/old.parquet", "the user's")
    output = project.run(
        """
        import os, pyarrow as pa, pyarrow.fs, pyarrow.parquet
        def read():
            import lmdb
            with lmdb.open("store", readonly=True) as store:
                assert store.begin().get(b"key") == b"the user's"
        def write():
            import lmdb
            with lmdb.open("store") as store, store.begin(write=True) as change:
                change.put(b"key", b"changed")
        def partition():
            table = pa.table({"part": [1], "a": [2]})
            pa.parquet.write_to_dataset(table, "table", ["part"], existing_data_behavior="delete_matching")
            assert pa.parquet.read_table("table")["a"].to_pylist() == [2]
        for action in (read, write, partition, lambda: pa.fs.LocalFileSystem().delete_dir("checkpoints")):
            try:
                print(action() or "worked")
            except Exception as error:
                print("refused" if "Permission denied" in str(error) or "samerun refused" in str(error) else error)
        """
    )
    worked = {"namespace": 4, "landlock": 1, "python": 0}[project.level]
    assert output.split() == ["worked"] * worked + ["refused"] * (4 - worked)


@pytest.mark.on("python")
def test_with_no_kernel_behind_it_a_library_whose_native_code_can_write_is_refused(project):
    """PyZMQ's opens files, and msgpack's does not. A library may use either for itself."""
    attempt = """
        import msgpack, jupyter_client
        try:
            import zmq
        except PermissionError as error:
            print(error.strerror)
        """
    assert project.run(attempt).startswith("samerun refused the library zmq")
    assert project.run(attempt, env={"SAMERUN_TRUST": "zmq"}) == ""


ONLY_LOOPBACK = """
import os, sys
def refuse(event, args):
    host = args[0] if event == "socket.getaddrinfo" else args[1][0] if event == "socket.connect" else "127.0.0.1"
    if host not in ("127.0.0.1", "/"):  # The second is how a local socket's path begins.
        print("tried to reach", host, flush=True)
        os._exit(1)
sys.addaudithook(refuse)
url = sys.argv[1]
"""
TRACKERS = {
    "wandb": "wandb.login(key='k' * 40, host=url); wandb.init(mode='online'); wandb.log({'a': 1}); wandb.finish()",
    "trackio": "trackio.init('p', None, None, 'me/space', dataset_id='me/data', webhook_url=url); "
    "trackio.log({'a': 1}); trackio.alert('a'); trackio.init('p', server_url=url + '?write_token=a'); "
    "trackio.finish(); trackio.sync('p', 'me/s')",
    "litlogger": "run = litlogger.init('a'); run['a'].append(1); litlogger.log({'a': 1}); run.finalize()\n"
    "from lightning.pytorch.loggers import LitLogger\n"
    "logger = LitLogger(); logger.log_metrics({'a': 1}); logger.finalize()",
    "mlflow": "mlflow.set_tracking_uri(url); mlflow.set_experiment('e'); mlflow.log_metric('a', 1); "
    "mlflow.MlflowClient(url).create_experiment('f')",
    "comet_ml": "comet_ml.Experiment('key').log_metric('a', 1); comet_ml.start('key', online=True).log_metric('a', 1)",
    "clearml": "clearml.Task.set_offline(False); clearml.Task.init('p', 't').get_logger().report_text('a')",
    "neptune": "neptune.init_run(project='a/b', mode='async')['a'].append(1)",
    "swanlab": "swanlab.login('key', host=url); swanlab.init(mode='cloud'); swanlab.log({'a': 1}); swanlab.finish()",
}
ADDRESSES = ("WANDB_BASE_URL", "COMET_URL_OVERRIDE", "CLEARML_API_HOST", "SWANLAB_API_HOST", "MLFLOW_TRACKING_URI")
ADDRESSES += ("HF_ENDPOINT", "LIGHTNING_CLOUD_URL", "TRACKIO_SERVER_URL")


@pytest.mark.on("landlock")
@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in TRACKERS])
def test_a_tracker_sends_nothing(name, project, server):
    project.run(f"{ONLY_LOOPBACK}import {name}\n{TRACKERS[name]}", server.url, env=dict.fromkeys(ADDRESSES, server.url))
    assert server.requests == []


@needs("wandb")
@pytest.mark.on("landlock")
def test_a_wandb_sweep_is_one_local_run_and_its_api_only_reads(project, server):
    source = """
import wandb
rate = {"min": 0.1, "max": 1, "distribution": "log_uniform_values"}
sweep = wandb.sweep({"method": "random", "parameters": {"rate": rate, "size": {"values": [8, 16]}}})
wandb.agent(sweep, lambda: print(dict(wandb.init(config={"size": 1, "own": 2}).config)), count=5)
service = wandb.Api(api_key="k" * 40, timeout=2)._service_api
for action in (
    lambda: wandb.agent("me/project/theirs", print),
    lambda: service.execute_graphql("# a comment\\n mutation Gone { deleteRun(input: {id: 1}) { id } }"),
):
    try:
        sys.exit(action())
    except RuntimeError as error:
        assert "samerun refused" in str(error)
service.execute_graphql('query Asked { run(name: "} mutation") { id } }')
"""
    output = project.run(ONLY_LOOPBACK + source, server.url, env=dict.fromkeys(ADDRESSES, server.url))
    assert output == "{'size': 8, 'own': 2, 'rate': 0.1}"
    queries = [json.loads(body)["query"].split()[:2] for body in server.bodies]
    assert ["query", "Asked"] in queries
    assert {kind for kind, name in queries} == {"query"}
