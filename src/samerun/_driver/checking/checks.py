"""`check`: observe both sides, replay them side by side, and judge."""

import contextlib
import dataclasses
import shutil
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._core.secrets import Secrets
from samerun._driver import rules
from samerun._driver.accepting import apply_accepted
from samerun._driver.checking import devices, shrinking
from samerun._driver.checking.coverage import doubted
from samerun._driver.checking.devices import require_replaceable
from samerun._driver.checking.failures import STAND_IN_LIMITS, failure
from samerun._driver.checking.observing import Observed, Side, observe
from samerun._driver.checking.pinned import PinnedSetup, PinnedSide, with_what_a_pin_is
from samerun._driver.checking.redaction import errors_without, without_secrets
from samerun._driver.checking.restarting import restart
from samerun._driver.checking.restored_batch import with_the_batch_restored
from samerun._driver.checking.results import conclude, without_training
from samerun._driver.checking.trying import with_remedies_tried
from samerun._driver.evidence import xla_replicas
from samerun._driver.fix.curing import check_cured
from samerun._driver.fix.patching import with_patch
from samerun._driver.launch import Command, Launcher
from samerun._driver.launch.ranks import sampled
from samerun._driver.launch.workspace import Progress, Setup, Workspace
from samerun._driver.pins.replaying import replay_against
from samerun._driver.records.reader import record_files
from samerun._driver.records.replayed import Replay
from samerun._driver.records.run import Runs
from samerun._driver.replay.experiment import OWN_REPLAY
from samerun._driver.replay.peeling import replay
from samerun._driver.settings import Settings


def check(
    reference: Command | Path,
    candidate: Command,
    settings: Settings,
    progress: Progress | None = None,
    launcher: Launcher | None = None,
    *,
    interrupted: threading.Event | None = None,
    show_early: Callable[[Result], None] | None = None,
) -> Result:
    """A `reference` that is a path names a pin. Several checks that share a `launcher` share its warm interpreters.

    Once `interrupted` is set, it gives what is known so far. `show_early` gets what the records alone show.
    """
    if settings.repro:
        require_replaceable(settings.repro)
        # An earlier check's script would pass for this one's.
        with contextlib.suppress(OSError):
            if settings.repro.is_file():
                settings.repro.resolve().unlink()
    if settings.keep and record_files(settings.keep):
        raise SamerunError(f"{settings.keep} already holds a record. Give --keep a folder of its own.")
    if settings.resume_at and sampled(candidate, settings.max_processes).ranks:
        raise SamerunError("--resume-at needs every rank to run. Use a smaller -n, or raise --max-processes.")
    trusted = PinnedSetup.read(reference) if isinstance(reference, Path) else Setup("reference", reference)
    settings = trusted.as_pinned(settings) if isinstance(trusted, PinnedSetup) else settings
    secrets = Secrets([str(reference), str(candidate)])

    def shown(result: Result) -> Result:
        return without_secrets(apply_accepted(result, settings.accept), secrets)

    with errors_without(secrets), contextlib.ExitStack() as stack:
        launcher = launcher or stack.enter_context(Launcher())
        workspace = stack.enter_context(Workspace(settings, launcher, progress, interrupted))
        setups = trusted, Setup("candidate", sampled(candidate, settings.max_processes))
        if settings.fix:
            result = _with_what_was_left_out(workspace, _compare_cured(workspace, *setups))
        else:
            result, runs = _compare(workspace, *setups, show_early and (lambda early: show_early(shown(early))))
            result = _with_what_was_left_out(workspace, result)
            if runs and settings.try_fixes and settings.replay:
                result = with_remedies_tried(workspace, setups[1], result, runs)
        if settings.diff:
            result = with_patch(workspace, setups, result, _compare_cured if settings.fix else compare)
    return shown(result)


def compare(workspace: Workspace, reference: Setup, candidate: Setup) -> Result:
    return _compare(workspace, reference, candidate)[0]


def _compare(
    workspace: Workspace, reference: Setup, candidate: Setup, show_early: Callable[[Result], None] | None = None
) -> tuple[Result, Runs | None]:
    sides = theirs, own = _observe(workspace, reference, candidate)
    if theirs.run.trained and not (own.run.trained or _has_failed(theirs) or own.failed) and own.run.notes("unmoved"):
        return without_training(theirs.run, own.run, list(map(str, sides))), None
    result, runs = judge(workspace, sides, show_early)
    return with_the_batch_restored(workspace, own.setup, result, runs, partial(_again, workspace, theirs)), runs


def _again(workspace: Workspace, theirs: Side, candidate: Setup, unless: str) -> Result | None:
    (own,) = observe(workspace, [candidate])
    if own.run.trained and any(finding.code == unless for finding in rules.judge(Runs(own.run, theirs.run))[0]):
        return None
    return judge(workspace, (theirs, own))[0]


def _with_what_was_left_out(workspace: Workspace, result: Result) -> Result:
    """All parts may have been compared before a last experiment, which might have shown more, was left out."""
    if not (reason := workspace.cut_short):
        return result
    rows = [
        doubted(row, f"{reason} before its last experiments") if result.is_exhaustive and row.part == "step" else row
        for row in result.coverage
    ]
    notice = f"This is the report so far: {reason}."
    return dataclasses.replace(result, coverage=tuple(rows), notices=(notice, *result.notices))


def _compare_cured(workspace: Workspace, reference: Setup, candidate: Setup) -> Result:
    return check_cured(workspace, (reference, candidate), examine)


def examine(workspace: Workspace, reference: Setup, candidate: Setup) -> tuple[Result, Runs]:
    return judge(workspace, _observe(workspace, reference, candidate))


def _observe(workspace: Workspace, reference: Setup, candidate: Setup) -> tuple[Side, Observed]:
    pinned = [reference.opened(workspace)] if isinstance(reference, PinnedSetup) else []
    observed = observe(workspace, [candidate] if pinned else [reference, candidate], is_first=True)
    if workspace.settings.keep:
        for side in observed:
            shutil.copytree(side.watch.record, workspace.settings.keep / side.setup.name, dirs_exist_ok=True)
    return (*pinned, *observed)[0], observed[-1]


def _has_failed(side: Side) -> bool:
    return isinstance(side, Observed) and side.failed


def judge(
    workspace: Workspace, sides: tuple[Side, Observed], show_early: Callable[[Result], None] | None = None
) -> tuple[Result, Runs]:
    theirs, own = sides
    for side in (side for side in sides if isinstance(side, Observed)):
        if not side.run.trained or side.run.notes("fault") or (side is theirs and side.failed):
            raise failure(side)
    runs = Runs(own.run, theirs.run)
    found = {finding.code for finding in rules.judge(runs)[0] if finding.severity != "note"}
    if own.failed and "uneven-steps" not in found:
        raise failure(own)
    explained = rules.explain(found, "gradient-scale", "step-mismatch")
    further = devices.follow_ups(workspace.settings, runs, explained)
    if (replayed := _no_replay(workspace, runs, found)) is None:
        if found and show_early:
            show_early(conclude(runs))
        against = partial(replay_against, theirs.pin) if isinstance(theirs, PinnedSide) else replay
        replayed = against(workspace, theirs.setup, own.setup, runs, explained, further)
    notices = [*_notices(workspace), *devices.fallbacks(*sides), *devices.finish(workspace, own.setup, replayed)]
    commands = list(map(str, sides))
    runs = Runs(own.run, theirs.run, replayed, restart(workspace, own))
    result = conclude(runs, commands, notices)
    if isinstance(theirs, PinnedSide):
        result = with_what_a_pin_is(result)
    if any(OWN_REPLAY in row.reason for row in result.coverage):
        result = dataclasses.replace(result, notices=(*result.notices, *workspace.own_failures[-1:]))
    if workspace.shrink:
        result = shrinking.with_what_was_shrunk(result, workspace.shrink, [side.folder for side in sides])
    return result, runs


def _no_replay(workspace: Workspace, runs: Runs, found: set[str]) -> Replay | None:
    if not workspace.settings.replay:
        return Replay("unproven", "it was turned off with --no-replay")
    if workspace.must_stop():
        return Replay("unproven", workspace.cut_short)
    if runs.candidate.simulated:
        return Replay("unproven", "it needs every rank, and the process group was simulated")
    if reason := xla_replicas.obstacle(runs):
        return Replay("unproven", reason)
    if "not-distributed" in found:
        return Replay("unproven", "the candidate's processes take no step together")
    return None


def _notices(workspace: Workspace) -> list[str]:
    if workspace.gpu_request is None:
        return []
    where = f" ({workspace.gpu_request})" if workspace.gpu_request else ""
    counts = " and ".join(f"{gpus or 'none'} for the {side}" for side, gpus in workspace.gpus.items())
    took = f"so a stand-in took their place: {counts}"
    return [f"The script asks for GPUs that are not here{where}, {took}. {STAND_IN_LIMITS}"]
