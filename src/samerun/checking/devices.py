"""The replay's further passes, which ask about a device's arithmetic."""

import functools
from collections.abc import Callable

from samerun.checking import precision
from samerun.checking.workspace import Setup, Workspace
from samerun.operators.repro import export
from samerun.operators.search import search
from samerun.record.replayed import Replay
from samerun.record.run import Runs
from samerun.replay.experiment import Experiment
from samerun.settings import Settings


def follow_ups(settings: Settings, runs: Runs, explained: bool) -> list[Callable[[Experiment, Replay], None]]:
    passes = [] if explained else [functools.partial(search, runs)]
    return [*passes, functools.partial(precision.measure, settings.precision)] if settings.precision else [*passes]


def finish(workspace: Workspace, candidate: Setup, replay: Replay) -> list[str]:
    """Answers `--precision` and `--repro`, however the replay ended. Gives notices for the report."""
    settings = workspace.settings
    if settings.precision:
        precision.note_if_missing(settings.precision, replay)
    return [export(workspace, candidate, replay, settings.repro)] if settings.repro else []
