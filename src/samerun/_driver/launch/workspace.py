"""A check's private folder, and starting a side inside it with the sandbox and the stand-in around it."""

import contextlib
import dataclasses
import itertools
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from samerun._core.checkout import counterpart
from samerun._core.errors import SamerunError
from samerun._core.jobs import Job, LargeGroup, ModelSize, Sandbox, Shrink, StandIn
from samerun._driver.launch import Command, Launcher, Running, overlays
from samerun._driver.launch.placeholders import expand_template
from samerun._driver.launch.process_count import asked_processes
from samerun._driver.launch.ranks import has_gpu
from samerun._driver.settings import Settings

Progress = Callable[[str, float | None], None]

# In a run's folder, once the script has asked for a missing GPU.
GPU_REQUEST = "gpu-request.json"
# And once it has been told that there is none.
GPU_INQUIRY = "gpu-inquiry"


@dataclasses.dataclass(frozen=True)
class Setup:
    """One side of a check. Its `job`, such as remedies, goes with all its runs."""

    name: str
    command: Command
    job: Job = dataclasses.field(default_factory=Job)
    # How many GPUs the stand-in pretends. With none it is off.
    gpus: int = 0
    # Files that the script reads in place of others.
    replaced: Mapping[Path, Path] = dataclasses.field(default_factory=dict)


class Workspace:
    """The folder holds the user's samples and weights, so only its owner can read it, and it is always removed."""

    def __init__(
        self,
        settings: Settings,
        launcher: Launcher,
        progress: Progress | None = None,
        interrupted: threading.Event | None = None,
    ) -> None:
        self.settings = settings
        self._interrupted, self._began = interrupted or threading.Event(), time.monotonic()
        # Why work was left out, once it has been.
        self.cut_short = ""
        self.progress: Progress = progress or (lambda text, share: None)
        self.ports_clash = False
        # Set once the two sides' models have been found not to fit the memory together.
        self.is_crowded = False
        self.shrink = Shrink() if settings.shrink else None
        self.is_shrink_settled = False
        # Of passes that samerun itself broke, each with its traceback.
        self.own_failures: list[str] = []
        # Set once a script has needed the stand-in: what it asked for and where, if that is known.
        self.gpu_request: str | None = None
        # From then on, how many GPUs each side gets.
        self.gpus: dict[str, int] = {}
        self._launcher = launcher
        self._numbers = itertools.count()
        self._started: list[tuple[Running, Path]] = []
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="samerun-", dir=settings.scratch)).resolve()
        except OSError as error:
            raise SamerunError(
                f"Cannot make a scratch folder in {Path(error.filename).parent}: {error.strerror}."
            ) from error

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *exception: object) -> None:
        for running, overlay in self._started:
            running.stop()
            overlays.discard(overlay)
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def side_by_side(self) -> bool:
        """Two runs at once would compete for memory, or for a port that the script has written into it."""
        return not (self.ports_clash or self.is_crowded or has_gpu())

    def must_stop(self) -> str:
        """Why no more is to be run, if so. Whoever asks then leaves its work out."""
        limit = self.settings.time_limit
        if self._interrupted.is_set():
            self.cut_short = "the check was interrupted"
        elif limit and time.monotonic() - self._began > limit:
            self.cut_short = f"the check reached its --time-limit of {limit:g} s"
        return self.cut_short

    @contextlib.contextmanager
    def changed(self, **changes: Any) -> Iterator[None]:
        """With other settings for a while."""
        settings = self.settings
        self.settings = dataclasses.replace(settings, **changes)
        try:
            yield
        finally:
            self.settings = settings

    def new_folder(self, name: str) -> Path:
        folder = self.folder / "runs" / f"{next(self._numbers)}-{name}"
        folder.mkdir(parents=True)
        return folder

    def overlay_of(self, folder: Path) -> Path:
        return self.folder / folder.name

    def start(self, setup: Setup, job: Job, folder: Path) -> Running:
        """Each run gets an overlay of its own, so none resumes from another's checkpoint."""
        self._clear_ended()
        overlay = self.overlay_of(folder)
        replaced = {**self._templates(setup.command, folder), **setup.replaced}
        command = setup.command
        copies = {str(path): str(copy) for path, copy in replaced.items()}
        gpus = setup.gpus or wanted_gpus(command) or 1
        around = Job(
            sandbox=Sandbox(str(overlay), (str(self.folder / "runs"), *command.venue.writable), copies),
            stand_in=StandIn(gpus, bool(setup.gpus), str(folder / GPU_REQUEST), str(folder / GPU_INQUIRY)),
            runs_eagerly=True,
            keeps_process_groups=True,
            large_group=LargeGroup(list(command.ranks), str(folder)) if command.ranks else None,
            model_size=ModelSize(str(folder), self.shrink) if self.shrink else None,
        )
        job = around | command.venue.job | setup.job | job
        running = self._launcher.start(
            command, job, logs=folder / "logs", cwd=command.cwd, env=command.venue.env, adopts=True
        )
        self._started.append((running, overlay))
        return running

    def _clear_ended(self) -> None:
        """What they downloaded is then in the real caches for the next run, and the rest no longer takes space."""
        for running, overlay in [started for started in self._started if started[0].done()]:
            running.stop()
            overlays.discard(overlay)
            self._started.remove((running, overlay))

    def _templates(self, command: Command, folder: Path) -> dict[Path, Path]:
        copies = {}
        checkout = command.venue.job.checkout
        for number, given in enumerate(self.settings.templates):
            template = Path((checkout and counterpart(checkout, str(given))) or given)
            copies[template] = folder / f"template-{number}{template.suffix}"
            copies[template].write_bytes(expand_template(template, n=command.processes or command.n))
        return copies


def wanted_gpus(command: Command) -> int | None:
    return command.processes or asked_processes(command)
