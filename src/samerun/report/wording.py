"""The sentences that every format shares."""

from collections import Counter

from samerun.findings import Finding, Result, Side
from samerun.report.text import count

_ENDINGS = {
    "finished": "ran to its end",
    "stopped": "stopped by samerun",
    "crashed": "crashed",
    "hung": "hung",
    "cut off": "its record is cut off",
}


def heading(finding: Finding) -> str:
    return f"{'accepted' if finding.accepted else finding.severity}[{finding.code}]"


def sentences(finding: Finding) -> list[tuple[str, str]]:
    """The evidence that is meant for a reader."""
    return [(str(key), value) for key, value in finding.evidence.items() if isinstance(value, str) and value]


def sides(result: Result) -> list[tuple[str, Side]]:
    both = (("reference", result.reference), ("candidate", result.candidate))
    return [(name, side) for name, side in both if side]


def describe(side: Side) -> str:
    where = count(side.processes, "process") + (f" on {side.device}" if side.device else "")
    return f"{where}, {count(side.steps, 'step')}, {count(side.samples, 'sample')}, {_ENDINGS[side.ending]}"


def coverage(result: Result) -> list[tuple[str, str]]:
    """What was and was not checked, as (topic, text). A failed check that has a finding speaks through it."""
    found = {finding.code for finding in result.findings}
    rules = [check for check in result.checks if check.name != "replay"]
    lines = []
    for status in ("failed", "skipped"):
        by_reason: dict[str, list[str]] = {}
        for check in rules:
            if check.status == status and (status == "skipped" or check.name not in found):
                by_reason.setdefault(check.reason, []).append(check.name)
        lines += [(status, _with_reason(", ".join(names), reason)) for reason, names in by_reason.items()]
    if passed := [check.name for check in rules if check.status == "passed"]:
        lines.append(("passed", ", ".join(passed)))
    lines += [("replay", _with_reason(check.status, check.reason)) for check in result.checks if check.name == "replay"]
    return lines + [("notice", notice) for notice in result.notices]


def conclusion(result: Result) -> str:
    """What follows the verdict's one word."""
    kinds = Counter("accepted finding" if finding.accepted else finding.severity for finding in result.findings)
    tally = ", ".join(
        count(kinds[kind], kind) for kind in ("error", "warning", "note", "accepted finding") if kinds[kind]
    )
    if result.verdict == "different":
        return tally
    claim = (
        "the replay proved the steps equal, and no check found a fault"
        if result.verdict == "same"
        else "no error or warning, but " + " and ".join(_doubts(result))
    )
    return f"{claim} ({tally})" if tally else claim


def _doubts(result: Result) -> list[str]:
    rules = [check for check in result.checks if check.name != "replay"]
    replays = [check for check in result.checks if check.name == "replay"]
    doubts = []
    if failed := [check.name for check in rules if check.status == "failed"]:
        doubts.append(f"{_names(failed)} did not pass")
    if blocked := [check.name for check in rules if check.blocks_proof and check.status != "failed"]:
        doubts.append(f"{_names(blocked)} could not be checked")
    if not replays or any(check.status != "passed" or check.blocks_proof for check in replays):
        doubts.append("the replay did not prove the steps equal")
    return doubts


def _names(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else count(len(names), "rule")


def _with_reason(subject: str, reason: str) -> str:
    return f"{subject}: {reason}" if reason else subject
