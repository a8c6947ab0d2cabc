"""Tries the remedies of a check's findings, so that the report can say which fixes were seen to work."""

import dataclasses

from samerun._core import remedies
from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._driver import rules
from samerun._driver.checking.observing import observe
from samerun._driver.fix.curing import cured
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.records.run import Runs


def with_remedies_tried(workspace: Workspace, candidate: Setup, result: Result, runs: Runs) -> Result:
    """The candidate is observed once more, cured. A fix was tried if its finding is then gone, and none is new."""
    before = _faults(Runs(runs.candidate, runs.reference))
    codes = {f.code for f in result.findings if f.code in before and f.code in remedies.CURABLE and not f.tried}
    # Behind these, the replay has not looked for the cause that their fix might uncover.
    codes = {code for code in codes if not rules.explain([code], "step-mismatch")}
    # A run that had to be skimmed takes minutes.
    if not codes or runs.candidate.skimmed or workspace.must_stop():
        return result
    try:
        workspace.progress("trying the fixes", None)
        (side,) = observe(workspace, [cured(candidate, runs, codes)])
    except SamerunError:
        return result
    if side.failed or not side.run.finished:
        return result
    findings, checks = rules.judge(Runs(side.run, runs.reference))
    if any(finding.code not in before and finding.severity != "note" for finding in findings):
        return result
    gone = codes.intersection(check.name for check in checks if check.status == "passed")
    tried = (dataclasses.replace(f, tried=True) if f.code in gone else f for f in result.findings)
    return dataclasses.replace(result, findings=tuple(tried))


def _faults(runs: Runs) -> set[str]:
    return {finding.code for finding in rules.judge(runs)[0] if finding.severity != "note"}
