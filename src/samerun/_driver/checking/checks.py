"""`check`: observe both sides, replay them side by side, and judge."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._core.secrets import Secrets
from samerun._driver import rules
from samerun._driver.accepting import apply_accepted
from samerun._driver.checking import devices
from samerun._driver.checking.devices import require_replaceable
from samerun._driver.checking.failures import STAND_IN_LIMITS, failure
from samerun._driver.checking.observing import Observed, observe
from samerun._driver.checking.redaction import errors_without, without_secrets
from samerun._driver.checking.restarting import restart
from samerun._driver.checking.restored_batch import with_the_batch_restored
from samerun._driver.checking.results import conclude, without_training
from samerun._driver.evidence import xla_replicas
from samerun._driver.fix.curing import check_cured
from samerun._driver.fix.patching import with_patch
from samerun._driver.launch import Command, Launcher
from samerun._driver.launch.ranks import sampled
from samerun._driver.launch.workspace import Progress, Setup, Workspace
from samerun._driver.records.reader import record_files
from samerun._driver.records.replayed import Replay
from samerun._driver.records.run import Runs
from samerun._driver.replay.peeling import replay
from samerun._driver.settings import Settings


def check(
    reference: Command,
    candidate: Command,
    settings: Settings,
    progress: Progress | None = None,
    launcher: Launcher | None = None,
) -> Result:
    """Several checks that share a `launcher` share its warm interpreters."""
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
    secrets = Secrets([str(reference), str(candidate)])
    with errors_without(secrets), contextlib.ExitStack() as stack:
        workspace = stack.enter_context(Workspace(settings, launcher or stack.enter_context(Launcher()), progress))
        setups = Setup("reference", reference), Setup("candidate", sampled(candidate, settings.max_processes))
        judge = _compare_cured if settings.fix else compare
        result = judge(workspace, *setups)
        if settings.diff:
            result = with_patch(workspace, setups, result, judge)
    return without_secrets(apply_accepted(result, settings.accept), secrets)


def compare(workspace: Workspace, reference: Setup, candidate: Setup) -> Result:
    sides = theirs, own = _observe(workspace, reference, candidate)
    if theirs.run.trained and not (own.run.trained or theirs.failed or own.failed) and own.run.notes("unmoved"):
        return without_training(theirs.run, own.run, [str(side.setup.command) for side in sides])
    return with_the_batch_restored(workspace, reference, candidate, *_judge(workspace, sides), examine)


def _compare_cured(workspace: Workspace, reference: Setup, candidate: Setup) -> Result:
    return check_cured(workspace, (reference, candidate), examine)


def examine(workspace: Workspace, reference: Setup, candidate: Setup) -> tuple[Result, Runs]:
    return _judge(workspace, _observe(workspace, reference, candidate))


def _observe(workspace: Workspace, reference: Setup, candidate: Setup) -> list[Observed]:
    sides = observe(workspace, [reference, candidate])
    if workspace.settings.keep:
        for side in sides:
            shutil.copytree(side.watch.record, workspace.settings.keep / side.setup.name, dirs_exist_ok=True)
    return sides


def _judge(workspace: Workspace, sides: list[Observed]) -> tuple[Result, Runs]:
    theirs, own = sides
    for side in sides:
        if not side.run.trained or side.run.notes("fault") or (side is theirs and side.failed):
            raise failure(side)
    runs = Runs(own.run, theirs.run)
    found = {finding.code for finding in rules.judge(runs)[0] if finding.severity != "note"}
    if own.failed and "uneven-steps" not in found:
        raise failure(own)
    explained = rules.explain(found, "gradient-scale", "step-mismatch")
    further = devices.follow_ups(workspace.settings, runs, explained)
    replayed = _no_replay(workspace, runs, found) or replay(
        workspace, theirs.setup, own.setup, runs, explained, further
    )
    notices = [*_notices(sides), *devices.fallbacks(*sides), *devices.finish(workspace, own.setup, replayed)]
    commands = [str(side.setup.command) for side in sides]
    runs = Runs(own.run, theirs.run, replayed, restart(workspace, own))
    return conclude(runs, commands, notices), runs


def _no_replay(workspace: Workspace, runs: Runs, found: set[str]) -> Replay | None:
    if not workspace.settings.replay:
        return Replay("unproven", "it was turned off with --no-replay")
    if runs.candidate.simulated:
        return Replay("unproven", "it needs every rank, and the process group was simulated")
    if reason := xla_replicas.obstacle(runs):
        return Replay("unproven", reason)
    if "not-distributed" in found:
        return Replay("unproven", "the candidate's processes take no step together")
    return None


def _notices(sides: Sequence[Observed]) -> list[str]:
    asked = next((side.stand_in for side in reversed(sides) if side.stand_in), None)
    if asked is None and not any(side.setup.eager_gpus for side in sides):
        return []
    where = f" ({asked['asked_for']}, {Path(asked['file']).name}:{asked['line']})" if asked and asked["file"] else ""
    return [f"The script asks for GPUs that are not here{where}, so a stand-in took their place. {STAND_IN_LIMITS}"]
