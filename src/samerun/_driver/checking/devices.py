"""What a check asks about devices: further passes of the replay, and notices."""

import functools
import re
from collections.abc import Callable

from samerun._driver.checking import precision
from samerun._driver.checking.observing import Observed
from samerun._driver.checking.repro import export
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.records.replayed import Replay
from samerun._driver.records.run import Runs
from samerun._driver.replay.experiment import Experiment
from samerun._driver.replay.operator_search import search
from samerun._driver.settings import Settings

_DEVICE_WORD = re.compile(r"(?:--(?:use[-_])?|.*=)?(?:accel|cuda|gpu|mps|tpu|xla|xpu)(?::\d+)?", re.IGNORECASE)


def follow_ups(settings: Settings, runs: Runs, explained: bool) -> list[Callable[[Experiment, Replay], None]]:
    passes = [] if explained else [functools.partial(search, runs)]
    return [*passes, functools.partial(precision.measure, settings.precision)] if settings.precision else [*passes]


def fallbacks(reference: Observed, candidate: Observed) -> list[str]:
    """Many scripts quietly take the CPU where their device is missing, and would then be compared with themselves."""
    notices = []
    for side, other in ((reference, candidate), (candidate, reference)):
        words = [word for word in side.setup.command.argv if word not in other.setup.command.argv]
        word = next(filter(_DEVICE_WORD.fullmatch, words), None)
        if word and side.run.device == "cpu" and not (side.stand_in or side.setup.eager_gpus):
            notices.append(
                f"The {side.setup.name} was given `{word}` but trained on the CPU, so no device was checked."
            )
    return notices


def finish(workspace: Workspace, candidate: Setup, replay: Replay) -> list[str]:
    """Answers `--precision` and `--repro`, however the replay ended. Gives notices for the report."""
    settings = workspace.settings
    if settings.precision:
        precision.note_if_missing(settings.precision, replay)
    return [export(workspace, candidate, replay, settings.repro)] if settings.repro else []
