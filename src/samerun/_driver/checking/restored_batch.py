"""Where the global batch has changed, checks once more with the reference's, so that the rest can be compared."""

import dataclasses
from collections.abc import Callable

from samerun._core import remedies
from samerun._core.errors import SamerunError
from samerun._core.findings import Coverage, Result
from samerun._driver.fix.curing import cured
from samerun._driver.fix.remedy_plans import plan_for
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.records.run import Runs

_CODE = "global-batch-changed"

# Checks another candidate against the same reference, unless its records show that code.
Examine = Callable[[Setup, str], Result | None]


def with_the_batch_restored(
    workspace: Workspace, candidate: Setup, result: Result, runs: Runs, examine: Examine
) -> Result:
    """It only fills in the table. A script may have its batch size in other places too, so no finding rests on it."""
    found = {finding.code for finding in result.findings}
    codes = {_CODE, *found.intersection(remedies.SCHEDULE)}
    if _CODE not in found or runs.replay is None or not runs.replay.steps:
        return result
    if plan_for(runs, codes).measured.batch is None:
        return result
    try:
        with workspace.changed(keep=None, resume_at=None, repro=None, precision=None):
            again = examine(cured(candidate, runs, codes), _CODE)
    except SamerunError:
        return result
    if again is None or any(finding.code == _CODE for finding in again.findings):
        return result
    # The records of the script as it is have judged its rates, which another batch may call for.
    known = {*found, *remedies.SCHEDULE}
    rows = (_merged(*pair, known) for pair in zip(result.coverage, again.coverage, strict=True))
    return dataclasses.replace(result, coverage=tuple(rows))


def _merged(row: Coverage, restored: Coverage, known: set[str]) -> Coverage:
    if row.status != "unverified" and not row.masked:
        return row
    if new := [code for code in restored.codes if code not in known]:
        reason = f"with the reference's batch, {', '.join(new)} is found too; restore the batch and check again"
        return dataclasses.replace(row, reason=reason)
    if restored.status == "unverified" or restored.masked:
        return row
    extent = f"with the reference's batch, {restored.extent}" if restored.extent else ""
    if row.status == "different":
        return dataclasses.replace(row, extent=extent, reason="", masked=False)
    return Coverage(row.part, "absent" if restored.status == "absent" else "equal", extent, restored.reason)
