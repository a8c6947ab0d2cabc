"""Runs as SLURM jobs, one for each, through submitit."""

import importlib.util
import math
import shutil
import threading
from collections.abc import Mapping
from typing import Any

from samerun.errors import SamerunError
from samerun.trials.store import Record
from samerun.trials.task import Task, perform_alone

# submitit's own default of five minutes would end most training runs.
_DEFAULT_MINUTES = 24 * 60
_SPARE_MINUTES = 5
_PORTABLE = ("name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")
_POLL_SECONDS = 0.2


class SlurmExecutor:
    """`options` are submitit's, such as `partition`. `cluster=local` runs the same jobs here, without SLURM."""

    def __init__(self, slots: int, cores: int | None, gpus: int, options: Mapping[str, str]) -> None:
        if importlib.util.find_spec("submitit") is None:
            raise SamerunError("`--on slurm` needs submitit: pip install 'samerun[slurm]'")
        self.slots, self._cores, self._gpus = slots, cores, gpus
        named = {name.replace("-", "_").removeprefix("slurm_"): value for name, value in options.items()}
        self._cluster = named.pop("cluster", "slurm")
        if self._cluster not in ("slurm", "local"):
            raise SamerunError(f"--slurm cluster is `slurm` or `local`, not {self._cluster!r}.")
        self._options = {
            name if name in _PORTABLE else f"slurm_{name}": int(value) if value.isdecimal() else value
            for name, value in named.items()
        }

    def open(self) -> None:
        if self._cluster == "slurm" and not shutil.which("sbatch"):
            raise SamerunError("`--on slurm` needs `sbatch`, which is not on PATH. Start the study on a login node.")

    def run(self, task: Task, stop: threading.Event) -> Record | None:
        import submitit

        job = self._submit(submitit, task)
        while not job.done():
            if stop.wait(_POLL_SECONDS):
                job.cancel(check=False)
                return None
        try:
            record: Record | None = job.result()
        except (submitit.core.utils.UncompletedJobError, submitit.core.utils.FailedJobError) as error:
            raise SamerunError(f"job {job.job_id} was lost. Start the study again to go on.\n{error}") from None
        return record

    def close(self) -> None:
        """Each run has cancelled its own job."""

    def _submit(self, submitit: Any, task: Task) -> Any:
        cores = self._cores or task.processes or 1
        minutes = math.ceil(task.max_seconds / 60) + _SPARE_MINUTES if task.max_seconds else _DEFAULT_MINUTES
        defaults = {"name": "samerun", "timeout_min": minutes, "cpus_per_task": cores}
        executor = submitit.AutoExecutor(task.folder.path / "slurm", cluster=self._cluster)
        try:
            executor.update_parameters(
                **defaults | ({"gpus_per_node": self._gpus} if self._gpus else {}) | self._options
            )
            return executor.submit(perform_alone, task.with_cores(cores))
        except (AssertionError, NameError, ValueError, submitit.core.utils.FailedJobError) as error:
            raise SamerunError(f"submitit could not submit a run: {error}") from None
