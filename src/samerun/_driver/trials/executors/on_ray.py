"""Runs as Ray tasks: on the cluster that RAY_ADDRESS names, or else on a private instance on this machine."""

import importlib.util
import logging
import os
import re
import threading
import urllib.parse
from typing import Any
from unittest import mock

from samerun._core.errors import SamerunError
from samerun._driver.trials.folders import Record
from samerun._driver.trials.task import Task, perform_alone

# The second keeps an instance on the loopback address, on Linux too. Ray reads it when it is imported.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_OF_A_NODE = re.compile(
    r"HOSTNAME|TMPDIR|XDG_RUNTIME_DIR|RAY_(?:JOB|RAYLET)_.*|(?:SLURM|SLURMD|KUBERNETES)_.*|.*_VISIBLE_[A-Z]+"
)
_POLL_SECONDS = 0.2


class RayExecutor:
    is_remote = True

    def __init__(self, slots: int, cores: int | None, gpus: int) -> None:
        if importlib.util.find_spec("ray") is None:
            raise SamerunError("`--on ray` needs Ray: pip install 'samerun[ray]'")
        self.slots, self._cores, self._gpus = slots, cores, gpus
        self.preparation: dict[str, str] = {}
        # A cluster's workers have the variables that their node was started with.
        self._exported = {name: value for name, value in os.environ.items() if not _OF_A_NODE.fullmatch(name)}
        self._ray: Any = None
        self._is_private = self._connected_here = False

    def open(self) -> None:
        if self._ray is not None:
            return
        address = os.environ.get("RAY_ADDRESS") or "local"
        if address.lower().startswith(("http://", "https://")):
            host = urllib.parse.urlsplit(address).hostname
            raise SamerunError(
                f"RAY_ADDRESS is {address}, the dashboard, which takes whole jobs and not tasks. Set it to `auto` or "
                f"{host}:6379 on a node of the cluster, or else to ray://{host}:10001."
            )
        with mock.patch.dict(os.environ, _PRIVATE if address == "local" else {}):
            import ray

            if not ray.is_initialized():
                try:
                    if address == "local":
                        _start_private(ray)
                    else:
                        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                except (ImportError, OSError, RuntimeError, ValueError) as error:
                    raise SamerunError(f"cannot reach Ray at {address!r}: {error}") from None
                self._is_private, self._connected_here = address == "local", True
        self._ray = ray

    def run(self, task: Task, stop: threading.Event) -> Record | None:
        ray, cores = self._ray, self._cores or task.processes or 1
        if self._is_private:
            # A cluster may grow to fit a task, but here one that does not fit would wait forever.
            resources = ray.cluster_resources()
            cores = min(cores, int(resources["CPU"]))
            if self._gpus > resources.get("GPU", 0):
                raise SamerunError(f"--gpus is {self._gpus}, and Ray found {resources.get('GPU', 0):g} GPUs here.")
        remote = ray.remote(num_cpus=cores, num_gpus=self._gpus, max_retries=0)(_perform)
        result = remote.remote(task.with_cores(cores), self._exported, self._gpus)
        while not ray.wait([result], timeout=_POLL_SECONDS)[0]:
            if stop.is_set():
                ray.cancel(result, force=True)
                return None
        try:
            record: Record | None = ray.get(result)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            raise SamerunError(f"Ray lost a run: {cause or error} Start the study again to go on.") from None
        return record

    def close(self) -> None:
        if self._connected_here:
            self._ray.shutdown()
        self._ray, self._connected_here = None, False


def _perform(task: Task, exported: dict[str, str], gpus: int) -> Record | None:
    # Ray hides the GPUs that are not a task's only from a task that has some.
    hidden = {} if gpus else {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return perform_alone(task, {**os.environ, **exported, **hidden}, threading.Event())


def _start_private(ray: Any) -> None:
    """Start an instance that contacts nothing outside this machine.

    With the dashboard and usage statistics both off, Ray still starts an API server that asks three clouds'
    metadata addresses where it is. Tasks do not need that server, and no option leaves it out. Looking for TPUs
    asks such an address too.
    """
    from ray._private import node, ray_constants

    if not hasattr(node.Node, "start_api_server") or not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
        raise SamerunError(f"cannot start Ray {ray.__version__} privately. Start it yourself, and set RAY_ADDRESS.")

    def no_api_server(self: Any, **options: Any) -> None:
        self._webui_url = None

    with (
        mock.patch.object(node.Node, "start_api_server", no_api_server),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            "local", include_dashboard=False, resources={"TPU": 0}, logging_level=logging.ERROR, log_to_driver=False
        )
