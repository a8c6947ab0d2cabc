"""Where runs are made: this machine, Ray or SLURM."""

import threading
from collections.abc import Sequence
from typing import Literal, Protocol

from samerun._core.errors import SamerunError
from samerun._driver.trials.folders import Record
from samerun._driver.trials.setups import Setup
from samerun._driver.trials.task import Task

Place = Literal["local", "ray", "slurm"]

# The first verdict needs five seeds on two sides. Runs far beyond those are likely to be thrown away.
_CLUSTER_JOBS = 10


class Executor(Protocol):
    """`preparation` is what sets a run up besides its command, by the flag that gave it."""

    slots: int
    is_remote: bool
    preparation: dict[str, str]

    def open(self) -> None:
        """Called before each run, from the main thread. A study that is all in the store never calls it."""

    def run(self, task: Task, stop: threading.Event) -> Record | None:
        """Block until the run is stored, or return None once `stop` is set. `slots` threads call this at once."""

    def close(self) -> None: ...


def make_executor(
    setups: Sequence[Setup],
    on: Place = "local",
    *,
    jobs: int | None = None,
    cores: int | None = None,
    gpus: int | None = None,
    warm: bool = False,
    slurm: Sequence[tuple[str, str]] = (),
) -> Executor:
    """`jobs` is the number of runs at once, and `cores` and `gpus` are each run's. None lets samerun choose."""
    for flag, value, least in (("--jobs", jobs, 1), ("--cores", cores, 1), ("--gpus", gpus, 0)):
        if value is not None and value < least:
            raise SamerunError(f"{flag} must be {least} or more, not {value}.")
    if slurm and on != "slurm":
        raise SamerunError("--slurm sets options for `--on slurm`, which was not given.")
    if warm and on != "local":
        raise SamerunError(f"--warm keeps interpreters on this machine, so it does not go with `--on {on}`.")
    if on == "local":
        from samerun._driver.trials.executors.local import LocalExecutor, share_out

        return LocalExecutor(share_out(setups, jobs, cores, gpus), warm)
    if on == "ray":
        from samerun._driver.trials.executors.on_ray import RayExecutor

        return RayExecutor(jobs or _CLUSTER_JOBS, cores, gpus or 0)
    from samerun._driver.trials.executors.on_slurm import SlurmExecutor

    return SlurmExecutor(jobs or _CLUSTER_JOBS, cores, gpus or 0, slurm)
