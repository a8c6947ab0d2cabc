"""Runs on this machine, each with a share of its cores and GPUs."""

import dataclasses
import os
import queue
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from samerun._core.errors import SamerunError
from samerun._driver.launch import Launcher
from samerun._driver.launch.ranks import has_gpu
from samerun._driver.trials.folders import Record
from samerun._driver.trials.setups import Setup
from samerun._driver.trials.task import Task, perform

# Nothing says how much memory a run needs.
_MOST_JOBS = 4


class Share(NamedTuple):
    """`gpus` is None to leave a run seeing whatever samerun sees."""

    cores: int
    gpus: tuple[str, ...] | None


def share_out(setups: Sequence[Setup], jobs: int | None, cores: int | None, gpus: int | None) -> list[Share]:
    """One share for each run that may go on at once."""
    all_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    devices = _visible_gpus()
    counts = [setup.processes for setup in setups]
    widest = max(count or 1 for count in counts)
    # A plain command may use every GPU that it sees, as DataParallel does, so hiding some would change it.
    if gpus is None and len(devices) >= widest and all(setup.at(1).processes for setup in setups):
        gpus = widest if jobs is None or jobs * widest <= len(devices) else None
    if gpus and gpus * (jobs or 1) > len(devices):
        raise SamerunError(f"{jobs or 1} runs at once with --gpus {gpus} need more than the {len(devices)} GPUs here.")
    if jobs is None:
        by_gpus = len(devices) // gpus if gpus else 1 if gpus is None and (devices or has_gpu()) else _MOST_JOBS
        by_cores = all_cores // (cores or widest)
        jobs = 1 if None in counts else max(1, min(by_cores, by_gpus, len(devices) if gpus else _MOST_JOBS))
    return [
        Share(cores or max(1, all_cores // jobs), None if gpus is None else tuple(devices[i * gpus : (i + 1) * gpus]))
        for i in range(jobs)
    ]


def _visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in listed.split(",") if name.strip() not in ("", "-1")]
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]


class LocalExecutor:
    """A warm interpreter saves each run its imports, but gives all of a rank's runs one hash seed."""

    is_remote = False

    def __init__(self, shares: Sequence[Share], warm: bool = False) -> None:
        self.slots = len(shares)
        self.preparation: dict[str, str] = {}
        self._free: queue.SimpleQueue[Share] = queue.SimpleQueue()
        for share in shares:
            self._free.put(share)
        self._launcher = Launcher(warm=warm)

    def open(self) -> None:
        self._launcher.__enter__()

    def run(self, task: Task, stop: threading.Event) -> Record | None:
        share = self._free.get()
        try:
            if share.gpus is not None:
                task = dataclasses.replace(task, env={"CUDA_VISIBLE_DEVICES": ",".join(share.gpus)})
            return perform(task.with_cores(share.cores), self._launcher, stop)
        finally:
            self._free.put(share)

    def close(self) -> None:
        self._launcher.__exit__()
