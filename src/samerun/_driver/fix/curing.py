"""`check --fix` and `run --fix`."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from samerun._core import remedies
from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._core.jobs import Job, Remedies, encode
from samerun._core.messages import say
from samerun._driver import rules
from samerun._driver.fix import remedy_plans
from samerun._driver.fix.remedy_plans import plan_for, plan_like
from samerun._driver.launch import Command, run_attached
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.records.reader import read_run
from samerun._driver.records.run import Run, Runs

Examine = Callable[[Workspace, Setup, Setup], tuple[Result, Runs]]

_KEPT_PLAN = "remedies.json"
# One cause can hide another: the gradient's scale only shows once gradients are reduced.
_MOST_ROUNDS = 4
# Linux takes 128 KiB in one environment variable.
_LARGEST_JOB = 100_000


def cured(setup: Setup, runs: Runs, codes: Collection[str]) -> Setup:
    """`setup` with `codes` cured, as far as `runs`, the records of an uncured check, allow."""
    return _with(setup, plan_for(runs, codes, setup.name))


def _with(setup: Setup, plan: Remedies, notes: Path | None = None) -> Setup:
    return dataclasses.replace(setup, job=setup.job | _job(plan, str(notes) if notes else None, quiet=True))


def check_cured(workspace: Workspace, setups: Sequence[Setup], examine: Examine) -> Result:
    """Observe both sides as they are, and then check them cured, again while that shows more that can be cured."""
    keep = workspace.settings.keep
    with workspace.changed(keep=None):
        with workspace.changed(replay=False):
            result, runs = examine(workspace, *setups)
        before, uncured = _alarms(result), result
        plans = [plan_for(runs, {*remedies.SAFE, *before}, setup.name) for setup in setups]
        try:
            result, runs, said = _round(workspace, setups, plans, examine)
            for _ in range(_MOST_ROUNDS - 1):
                if (extended := _extended(plans[1], runs, _alarms(result))) is None:
                    break
                plans[1] = extended
                before += _alarms(result)
                result, runs, said = _round(workspace, setups, plans, examine)
        except SamerunError:
            if not workspace.cut_short:
                raise
    if workspace.cut_short:
        # A finding that was not looked for again would seem to be cured.
        rows = (
            dataclasses.replace(row, reason=workspace.cut_short) if row.status == "unverified" else row
            for row in uncured.coverage
        )
        return dataclasses.replace(uncured, coverage=tuple(rows))
    for setup, run in zip(setups, (runs.reference, runs.candidate), strict=True):
        if keep and run:
            shutil.copytree(run.folder, keep / setup.name, dirs_exist_ok=True)
    if keep:
        remedy_plans.save(plans[1], keep / _KEPT_PLAN)
    summary = _summary(list(dict.fromkeys(before)), _alarms(result))
    return dataclasses.replace(result, notices=(summary, *said, *result.notices))


def _round(
    workspace: Workspace, setups: Sequence[Setup], plans: list[Remedies], examine: Examine
) -> tuple[Result, Runs, list[str]]:
    folder = workspace.new_folder("notes")
    sides = [_with(setup, plan, folder) for setup, plan in zip(setups, plans, strict=True)]
    try:
        result, runs = examine(workspace, *sides)
    except SamerunError as error:
        # A script may have its batch size written into other places too.
        if plans[1].measured.batch is None:
            raise SamerunError(f"The script runs as it is, but not with the remedies applied. {error}") from error
        plans[1] = plans[1].measuring(batch=None)
        result, runs, said = _round(workspace, setups, plans, examine)
        return result, runs, [*said, "Limit of the remedy for global-batch-changed: the script fails at another batch."]
    return result, runs, remedies.read_notes(folder)


def _extended(plan: Remedies, runs: Runs, remaining: Collection[str]) -> Remedies | None:
    """With the cures that only this round could measure. None if there are none."""
    new = [code for code in remaining if code in remedies.CURABLE and code not in plan.codes]
    if not new:
        return None
    old, found, codes = plan.measured, plan_for(runs, new).measured, (*plan.codes, *new)
    reschedules = any(code in remedies.SCHEDULE for code in new)
    measured = dataclasses.replace(
        old,
        scale=found.scale or old.scale,
        unsynced=found.unsynced or old.unsynced,
        batch=found.batch or old.batch,
        schedule=plan_for(runs, codes).measured.schedule if reschedules else old.schedule,
    )
    return Remedies(codes, measured)


def _alarms(result: Result) -> list[str]:
    return [finding.code for finding in result.findings if finding.severity != "note"]


def _summary(before: Sequence[str], after: Collection[str]) -> str:
    gone = [code for code in before if code not in after]
    outcome = f"They removed {', '.join(gone)}." if gone else "They removed no finding."
    if gone:
        outcome += " To train with the same remedies, add `--keep DIR` here, and then use `run --fix --like DIR`."
    return f"Both sides ran with the remedies applied, so this says nothing of the script as it is. {outcome}"


def run_fixed(command: Command, like: Path | None = None) -> int:
    """Run the command to its end, cured. `like` is a record of the reference, or the folder of a `check --keep`."""
    plan = Remedies() if like is None else _plan_from(like)
    with tempfile.TemporaryDirectory(prefix="samerun-") as folder:
        status = run_attached(command, _job(plan, folder, quiet=False))
        if not remedies.read_notes(Path(folder)):
            say("the remedies changed nothing on this machine")
    return status


def _plan_from(like: Path) -> Remedies:
    if (like / _KEPT_PLAN).exists():
        return remedy_plans.load(like / _KEPT_PLAN)
    if not all((like / side).is_dir() for side in ("reference", "candidate")):
        return _like_alone(_trained(like))
    runs = Runs(_trained(like / "candidate"), reference := _trained(like / "reference"))
    found = [finding.code for finding in rules.judge(runs)[0] if finding.severity != "note"]
    return plan_for(runs, {*remedies.SAFE, *found, "gradient-scale"}).measuring(
        scale=plan_like(reference).measured.scale
    )


def _like_alone(reference: Run) -> Remedies:
    if not reference.finished:
        say("the recorded run did not finish, so its schedule is not restored")
    return plan_like(reference)


def _trained(folder: Path) -> Run:
    run = read_run(folder)
    if not run.trained:
        raise SamerunError(f"The record in {folder} holds no optimizer step, so there is nothing to be like.")
    return run


def _job(plan: Remedies, notes: str | None, quiet: bool) -> Job:
    job = Job(remedies=dataclasses.replace(plan, notes=notes, quiet=quiet))
    if (size := len(encode(job))) > _LARGEST_JOB:
        raise SamerunError(
            f"The model has too many tensors for the measured remedies ({size:,} bytes of measurements, and "
            f"{_LARGEST_JOB:,} fit). `samerun run --fix` without --like applies the others."
        )
    return job
