"""What a launched process is asked to do. It travels in the environment, and so reaches every descendant."""

import base64
import dataclasses
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from samerun._core import remedies

VARIABLE = "SAMERUN_JOB"
SITE_FOLDER = str(Path(__file__).parents[1] / "_agent" / "site")

Arithmetic = Literal["bf16", "tf32", "tpu"]

# Paths are strings here, since a pickled `Path` does not open in every Python version.


@dataclass(frozen=True)
class InputLog:
    """Note what a trial's run reads after `started`, outside the folders `ignored`."""

    log: str
    notes: str
    ignored: tuple[str, ...]
    started: int
    # It replaces a loopback port that is written into the script.
    port: int | None = None


@dataclass(frozen=True)
class Sandbox:
    # The folder that takes the writes, shared by all processes of one run.
    overlay: str
    # Folders that are written directly.
    passthrough: tuple[str, ...] = ()
    # For a file's absolute path, the path of a copy that the script reads in its place.
    templates: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkout:
    """The run is to use `copy`, a checkout of one revision, wherever it is led to the working `tree`."""

    tree: str
    copy: str
    # A JSON list of the names and real paths of the tree's files that are not as in the revision.
    changed: str
    notes: str


@dataclass(frozen=True)
class StandIn:
    # How many GPUs the script is told of.
    gpus: int = 1
    on: bool = True
    # While it is off, the first request for a missing GPU creates this file: JSON with `asked_for`, `file` and `line`.
    marker: str | None = None
    # And this one, empty, once the script has only asked whether there is a GPU.
    inquiry: str | None = None


@dataclass(frozen=True)
class Remedies:
    codes: tuple[str, ...] = remedies.SAFE
    measured: remedies.Measured = field(default_factory=remedies.Measured)
    # What was changed is written into this folder, and printed unless `quiet`.
    notes: str | None = None
    quiet: bool = False

    def measuring(self, **changes: Any) -> "Remedies":
        return dataclasses.replace(self, measured=dataclasses.replace(self.measured, **changes))


@dataclass(frozen=True)
class OperatorAudit:
    """Repeat each call of `step` on the CPU, list the wrong ones in `folder`, and go on with the CPU's result."""

    folder: str
    step: int
    # The site that keeps the device's result.
    spared: str | None
    # Shrink each wrong call to a script.
    scripts: bool


@dataclass(frozen=True)
class Recording:
    folder: str
    # Tells the attempts of a requeued job apart.
    launch: str = ""
    # Under `check`, a fault in the recorder is an error, and tracebacks go to the folder `diagnostics`.
    checking: bool = False
    diagnostics: str | None = None


@dataclass(frozen=True)
class RestartWatch:
    """With `step`, this is the unbroken run, and otherwise the resumed one.

    After its first checkpoint from `step` on, each rank leaves a file `paused-PID` in `folder` and waits for `go`.
    """

    folder: str
    step: int | None


@dataclass(frozen=True)
class Skim:
    """Real training ends after `samples` or `train_seconds`. With no `skim_seconds`, the process stands still there."""

    folder: str
    skim_seconds: float
    samples: int = 0
    train_seconds: float = 0
    # Those that run, where that is not all.
    ranks: list[int] | None = None
    # In place of `samples` and `train_seconds`: the half-open ranges of steps that are real, the first from step 0.
    real_steps: list[list[int]] | None = None


@dataclass(frozen=True)
class LargeGroup:
    """Only `ranks` run. They meet in `folder`."""

    ranks: list[int]
    folder: str


@dataclass(frozen=True)
class Shrink:
    narrow: bool = True
    shallow: bool = True


@dataclass(frozen=True)
class Memory:
    """The machine's `total` bytes are for about so many `processes`: this run's, and those in the folders `beside`."""

    total: int
    processes: int
    beside: tuple[str, ...] = ()
    has_gpu: bool = False


@dataclass(frozen=True)
class ModelSize:
    """The notes of `_core.model_size` are left in `folder`."""

    folder: str
    shrink: Shrink | None = None
    memory: Memory | None = None


@dataclass(frozen=True)
class Job:
    """`_agent.start` installs the parts that are set, in this order."""

    input_log: InputLog | None = None
    sandbox: Sandbox | None = None
    checkout: Checkout | None = None
    stand_in: StandIn | None = None
    runs_eagerly: bool = False
    keeps_process_groups: bool = False
    # Move every seed that the script sets by this trial's.
    reseed: int | None = None
    # The real paths of the Python files that the sandbox has replaced.
    patched_sources: tuple[str, ...] = ()
    remedies: Remedies | None = None
    arithmetic: Arithmetic | None = None
    # The file that gets the counts of emulated products and lost updates.
    precision_tally: str | None = None
    operator_audit: OperatorAudit | None = None
    recording: Recording | None = None
    restart: RestartWatch | None = None
    skim: Skim | None = None
    # The file with the replay's `Instructions`.
    replay: str | None = None
    large_group: LargeGroup | None = None
    model_size: ModelSize | None = None

    def __or__(self, other: "Job") -> "Job":
        return dataclasses.replace(self, **other.parts())

    def parts(self) -> dict[str, Any]:
        """Those that are set, by name."""
        given = ((part, getattr(self, part.name)) for part in dataclasses.fields(self))
        return {part.name: value for part, value in given if value != part.default}


def encode(job: Job) -> str:
    return base64.b64encode(pickle.dumps(job, protocol=5)).decode()


def job_in(env: Mapping[str, str]) -> Job:
    job: Job = pickle.loads(base64.b64decode(env[VARIABLE])) if VARIABLE in env else Job()
    return job


def environment(job: Job, base: Mapping[str, str]) -> dict[str, str]:
    """`base`, with what makes every Python process under it start `job`."""
    return {**base, "PYTHONPATH": python_path(base), VARIABLE: encode(job)}


def python_path(env: Mapping[str, str]) -> str:
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path and path != SITE_FOLDER]
    return os.pathsep.join([SITE_FOLDER, *paths])
