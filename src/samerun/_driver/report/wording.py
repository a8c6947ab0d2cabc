"""The sentences that every format shares."""

from collections import Counter
from collections.abc import Iterable, Sequence

from samerun._core.findings import Finding, Result, Side
from samerun._driver.text import count

_ENDINGS = {
    "finished": "ran to its end",
    "stopped": "stopped by samerun",
    "crashed": "crashed",
    "hung": "hung",
    "cut off": "its record is cut off",
}


def heading(finding: Finding) -> str:
    return f"{'accepted' if finding.accepted else finding.severity}[{finding.code}]"


def fix(finding: Finding) -> str:
    return f"({'tried' if finding.tried else 'untested'}) {finding.fix}"


def sentences(finding: Finding) -> list[tuple[str, str]]:
    """The evidence that is meant for a reader."""
    return [(str(key), value) for key, value in finding.evidence.items() if isinstance(value, str) and value]


def sides(result: Result) -> list[tuple[str, Side]]:
    both = (("reference", result.reference), ("candidate", result.candidate))
    return [(name, side) for name, side in both if side]


def describe(side: Side) -> str:
    where = count(side.processes, "process") + (f" on {side.device}" if side.device else "")
    return f"{where}, {count(side.steps, 'step')}, {count(side.samples, 'sample')}, {_ENDINGS[side.ending]}"


def remarks(result: Result) -> list[tuple[str, str]]:
    """Gaps in the records, and how the runs were made, as (topic, text)."""
    gaps = [("record", check.reason) for check in result.checks if check.name == "record"]
    return gaps + [("notice", notice) for notice in result.notices]


def conclusion(result: Result) -> str:
    """What follows the verdict's one word."""
    tally = _tally(result.findings)
    if result.verdict == "same":
        return "every part was compared, and none differs" + (f" ({tally})" if tally else "")
    if result.verdict == "different":
        causes = "this cause" if len(result.findings) == 1 else "these causes"
        return f"{tally}; {causes}, and nothing else" if result.is_exhaustive else "; ".join([tally, *_doubts(result)])
    differing = [row for row in result.coverage if row.status == "different"]
    if not differing:
        return "; ".join(["no error or warning" + (f" ({tally})" if tally else ""), *_doubts(result)])
    codes = {code for row in differing for code in row.codes}
    tolerated = _tally(finding for finding in result.findings if finding.code in codes)
    claim = f"the runs differ in {_listed([row.part for row in differing])}"
    claim += f" only by {tolerated}" if tolerated else ""
    return f"{claim}, and in nothing else" if result.is_exhaustive else "; ".join([claim, *_doubts(result)])


def _tally(findings: Iterable[Finding]) -> str:
    kinds = Counter("accepted finding" if finding.accepted else finding.severity for finding in findings)
    order = ("error", "warning", "note", "accepted finding")
    return ", ".join(count(kinds[kind], kind) for kind in order if kinds[kind])


def _doubts(result: Result) -> list[str]:
    doubts = []
    if unverified := [row.part for row in result.coverage if row.status == "unverified"]:
        is_all = len(unverified) == len(result.coverage)
        doubts.append("no part was verified" if is_all else f"not verified: {', '.join(unverified)}")
    if masked := [row.part for row in result.coverage if row.masked]:
        doubts.append(f"another cause may hide in {_listed(masked)}")
    return doubts


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
