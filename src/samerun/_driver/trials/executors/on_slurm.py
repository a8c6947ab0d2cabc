"""Runs as SLURM jobs, one for each, through submitit."""

import importlib.util
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samerun._core.errors import SamerunError
from samerun._driver.trials.folders import Record
from samerun._driver.trials.task import Task, perform_alone

# submitit's own default of five minutes would end most training runs.
_DEFAULT_MINUTES = 24 * 60
_SPARE_MINUTES = 5
_PORTABLE = ("name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node", "stderr_to_stdout")
_LINES, _SWITCHES = ("setup", "teardown"), ("exclusive", "use_srun", "stderr_to_stdout")
_SEVERAL_TASKS = ("nodes", "tasks_per_node", "ntasks_per_node")
_POLL_SECONDS = 0.2
# How often SLURM is asked about a job, and how often in the first minute after the job was told to end.
_QUEUE_SECONDS, _HURRIED_SECONDS, _HURRY_SECONDS = 30, 1, 60
_ENDED = re.compile("CANCELLED|COMPLETED|FAILED|TIMEOUT|PREEMPTED|NODE_FAIL|BOOT_FAIL|OUT_OF_MEMORY|DEADLINE")
_INTERRUPTED = "interrupted"
# With these, Lightning and many scripts take it that SLURM has started their ranks, and start none of their own.
_OF_THE_JOB = re.compile(r"(?:SLURM|SLURMD|SRUN|SUBMITIT|PMI|PMIX|OMPI_COMM_WORLD)_.*")
_RESOURCES = re.compile(r"SLURM_(?:CONF|TMPDIR|CPUS_.*|MEM_.*|GPUS.*)")


class SlurmExecutor:
    """`options` are submitit's, such as `partition`. `cluster=local` runs the same jobs here, without SLURM."""

    is_remote = True

    def __init__(self, slots: int, cores: int | None, gpus: int, options: Sequence[tuple[str, str]]) -> None:
        if importlib.util.find_spec("submitit") is None:
            raise SamerunError("`--on slurm` needs submitit: pip install 'samerun[slurm]'")
        self.slots, self._cores, self._gpus = slots, cores, gpus
        named = _typed(options)
        self.preparation = {"--slurm setup": "\n".join(named["setup"])} if "setup" in named else {}
        self._cluster = named.pop("cluster", "slurm")
        if self._cluster not in ("slurm", "local"):
            raise SamerunError(f"--slurm cluster is `slurm` or `local`, not {self._cluster!r}.")
        if several := [name for name in _SEVERAL_TASKS if named.get(name, 1) != 1]:
            raise SamerunError(f"--slurm {several[0]}: a run is one task on one node, and starts its own ranks.")
        self._options = {name if name in _PORTABLE else f"slurm_{name}": value for name, value in named.items()}
        if self._cluster == "local" and "setup" in named:
            self._options["local_setup"] = named["setup"]

    def open(self) -> None:
        if self._cluster == "slurm" and not shutil.which("sbatch"):
            raise SamerunError("`--on slurm` needs `sbatch`, which is not on PATH. Start the study on a login node.")

    def run(self, task: Task, stop: threading.Event) -> Record | None:
        import submitit

        job = self._submit(submitit, task)
        has_queue = self._cluster == "slurm" and bool(shutil.which("squeue"))
        ending = _wait(job, task.folder.slurm / _INTERRUPTED, stop, has_queue)
        if stop.is_set() and not job.done():
            job.cancel(check=False)
            return None
        if ending:
            raise SamerunError(
                f"job {job.job_id} ended with no result ({ending}). Start the study again to go on. "
                f"Its output is in {task.folder.slurm}."
            )
        try:
            record: Record | None = job.result()
        except (submitit.core.utils.UncompletedJobError, submitit.core.utils.FailedJobError) as error:
            told = task.hider.text(str(error))
            raise SamerunError(f"job {job.job_id} was lost. Start the study again to go on.\n{told}") from None
        return record

    def close(self) -> None:
        """Each run has cancelled its own job."""

    def _submit(self, submitit: Any, task: Task) -> Any:
        cores = self._cores or task.processes or 1
        minutes = math.ceil(task.max_seconds / 60) + _SPARE_MINUTES if task.max_seconds else _DEFAULT_MINUTES
        defaults = {"name": "samerun", "timeout_min": minutes, "cpus_per_task": cores}
        try:
            executor = submitit.AutoExecutor(task.folder.slurm, cluster=self._cluster)
            executor.update_parameters(
                **defaults | ({"gpus_per_node": self._gpus} if self._gpus else {}) | self._options
            )
            return executor.submit(_perform, task.with_cores(cores))
        except (AssertionError, NameError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise SamerunError(f"submitit could not submit a run: {error}") from None


def _typed(options: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """A command line has only text, where submitit wants lists, switches and numbers."""
    named: dict[str, Any] = {}
    for given, text in options:
        name = given.strip().lstrip("-").replace("-", "_").removeprefix("slurm_")
        try:
            if name in _LINES or name == "srun_args":
                named.setdefault(name, []).extend([text] if name in _LINES else shlex.split(text))
            elif name == "additional_parameters":
                option, separator, value = text.lstrip("-").partition("=")
                named.setdefault(name, {})[option] = value if separator else True
            elif name in _SWITCHES and text.lower() in ("true", "yes", "1", "false", "no", "0"):
                is_on = text.lower() in ("true", "yes", "1")
                named[name] = None if name == "exclusive" and not is_on else is_on
            else:
                is_count = re.fullmatch(r"0|[1-9][0-9]*", text)
                named[name] = int(text) if is_count else float(text) if name == "mem_gb" else text
        except ValueError as error:
            raise SamerunError(f"--slurm {given}: {error}.") from None
    return named


def _wait(job: Any, mark: Path, stop: threading.Event, has_queue: bool) -> str | None:
    """How the job ended, if with no result. submitit would wait forever after a preemption, or with no accounting."""
    asked = undisturbed = time.monotonic()
    ending = None
    while not job.done() and not stop.wait(_POLL_SECONDS):
        now, is_interrupted = time.monotonic(), mark.exists()
        undisturbed = undisturbed if is_interrupted else now
        pause = _HURRIED_SECONDS if is_interrupted and now - undisturbed < _HURRY_SECONDS else _QUEUE_SECONDS
        if has_queue and now - asked > pause:
            # A result may take a while to show on a shared disk, so an ending counts the second time.
            earlier, ending, asked = ending, _ending(job.job_id), now
            if earlier and ending:
                return ending
    return job.state if mark.exists() else None


def _ending(job_id: str) -> str | None:
    arguments = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}"]
    answer = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if "Invalid job id" in answer.stderr:
        return "SLURM no longer knows it"
    return state if _ENDED.fullmatch(state := answer.stdout.strip()) else None


def _perform(task: Task) -> Record | None:
    """In the job. submitit ignores SIGTERM, so the command's death would pass for a crash of its own."""
    stop, mark = threading.Event(), task.folder.slurm / _INTERRUPTED
    # Through a thread, since the handler may interrupt this one while it holds the event's lock.
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=stop.set).start())
    mark.unlink(missing_ok=True)
    kept = {k: v for k, v in os.environ.items() if not _OF_THE_JOB.fullmatch(k) or _RESOURCES.fullmatch(k)}
    record = perform_alone(task, kept, stop)
    if record is None and stop.is_set():
        # With no result, the study goes on waiting if SLURM queues the job again.
        if task.folder.is_claimed_by(task.claim):
            mark.touch()
        raise SystemExit(128 + signal.SIGTERM)
    return record
