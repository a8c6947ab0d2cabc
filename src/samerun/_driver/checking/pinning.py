"""`pin`: observe a recipe and keep what a later check needs of it."""

import contextlib
import dataclasses
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._core.model_size import Built, left_in
from samerun._core.secrets import Secrets
from samerun._driver.accepting import apply_accepted
from samerun._driver.checking.checks import judge
from samerun._driver.checking.failures import failure
from samerun._driver.checking.observing import Observed, observe
from samerun._driver.checking.pinned import PinnedSetup
from samerun._driver.checking.redaction import errors_without, without_secrets
from samerun._driver.launch import Command, Launcher
from samerun._driver.launch.ranks import sampled
from samerun._driver.launch.workspace import Progress, Setup, Workspace
from samerun._driver.pairing.paired_steps import real_steps
from samerun._driver.pins import condensing
from samerun._driver.pins.file import LARGEST, Pin, decode, encode, require_replaceable, write_pin
from samerun._driver.pins.making import made
from samerun._driver.settings import Settings

_MOST_SAMPLES = 4096
_LARGEST_RECORD = LARGEST * 2 // 5
_MOST_TRIES = 3


def pin(
    command: Command,
    path: Path,
    settings: Settings,
    progress: Progress | None = None,
    launcher: Launcher | None = None,
) -> Result:
    """Gives the check of the same command against the pin, which shows what a later one can prove."""
    require_replaceable(path)
    if sampled(command, settings.max_processes).ranks:
        raise SamerunError("A pin needs every rank to run. Use a smaller -n, or raise --max-processes.")
    secrets = Secrets([str(command)])
    # A project's settings for its checks may be among them.
    settings = dataclasses.replace(settings, replay=True, precision=None, repro=None, resume_at=None)
    with errors_without(secrets), contextlib.ExitStack() as stack:
        launcher = launcher or stack.enter_context(Launcher())
        workspace = stack.enter_context(Workspace(settings, launcher, progress))
        side, kept = _observed(workspace, Setup("recipe", command))
        content = made(workspace, side.setup, kept)
        result, _ = judge(workspace, (PinnedSetup.of(decode(content, path), path).opened(workspace), side))
        write_pin(path, content)
    return without_secrets(apply_accepted(result, settings.accept), secrets)


def _observed(workspace: Workspace, setup: Setup) -> tuple[Observed, Pin]:
    """With so few real samples that their digests leave room for the replay."""
    samples = min(workspace.settings.max_samples or _MOST_SAMPLES, _MOST_SAMPLES)
    for _ in range(_MOST_TRIES):
        with workspace.changed(max_samples=samples):
            (side,) = observe(workspace, [setup], is_first=True)
        if side.failed or not side.run.trained or side.run.notes("fault"):
            raise failure(side)
        if (skim := side.run.first.skim) and skim.slow:
            trained = (step.samples for step in side.run.first.steps if step.index < real_steps(side.run))
            samples = max(trained) * side.run.world
        kept = Pin(condensing.record_of(side.run), samples, workspace.shrink, left_in(side.folder, Built))
        if (size := len(encode(kept))) <= _LARGEST_RECORD:
            break
        samples = max(
            min(samples, side.run.first.status.samples * side.run.world) * _LARGEST_RECORD // size * 3 // 4, 1
        )
    return side, kept
