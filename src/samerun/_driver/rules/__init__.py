"""One file for each finding code: a pure function from records to findings, with its explanation as its docstring.

A rule's module has the `PART` of a run that it speaks of, and an `ORDER`, which is lower for causes nearer the root.
It finds faults in the records with `check(runs)`, or gives the replay's gaps of its `TOPICS` a name with
`name(runs, gap)`, or both. It may also have:

- `EXPLAINS`: the codes that are mere consequences of it, which are then left out.
- `NEEDS`: what it must have had before it for its silence to count as a pass.
- `IN_EVERY_ROUND`: it is asked again after the replay has neutralised a cause.
- `override(runs, finding)`, if dividing the batch is what brings the fault about, so that a library that runs the loop
  answers for it. It gives an `Override`.
- `applies(runs)`, if its evidence is only gathered on demand. It is not listed among the checks where that is false.
"""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Collection
from types import ModuleType

from samerun._core.findings import Check, Finding, Part
from samerun._driver.evidence import simulation, xla_replicas
from samerun._driver.records.run import Runs
from samerun._driver.rules._kit import Override, Unchecked


@functools.cache
def _rules() -> dict[str, ModuleType]:
    names = [found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")]
    modules = {name.replace("_", "-"): importlib.import_module(f"{__name__}.{name}") for name in names}
    return dict(sorted(modules.items(), key=lambda pair: pair[1].ORDER))


def explanations() -> dict[str, str]:
    return {code: (rule.__doc__ or "").strip() for code, rule in _rules().items()}


def _consequences(code: str) -> Collection[str]:
    listed: Collection[str] = getattr(_rules()[code], "EXPLAINS", ())
    return _rules() if listed == "all" else listed


def explain(found: Collection[str], *codes: str) -> bool:
    """Whether all of `codes` would be mere consequences of what was found."""
    return all(any(code in _consequences(cause) for cause in found) for code in codes)


def part_of(code: str) -> Part:
    part: Part = _rules()[code].PART
    return part


def override(runs: Runs, finding: Finding) -> Override | None:
    rule = _rules()[finding.code]
    return rule.override(runs, finding) if hasattr(rule, "override") else None


def _outcomes(rule: ModuleType, runs: Runs) -> list[Finding | Unchecked]:
    """The records' findings have the better lines and pictures, so a gap is only named where they have none."""
    outcomes = list(rule.check(runs)) if hasattr(rule, "check") else []
    if runs.replay and not any(isinstance(one, Finding) and one.severity != "note" for one in outcomes):
        outcomes += filter(None, (rule.name(runs, gap) for gap in runs.replay.about(*getattr(rule, "TOPICS", ()))))
    row = runs.replay.parts.get(rule.PART) if runs.replay else None
    is_settled = row is not None and row.status != "unverified"
    return [one for one in outcomes if not (isinstance(one, Unchecked) and one.replay_settles and is_settled)]


def _behind(runs: Runs, explained: Collection[str]) -> dict[str, list[Finding]]:
    """What the replay found once it had neutralised a cause."""
    found: dict[str, list[Finding]] = {}
    for later in runs.replay.rounds[1:] if runs.replay else ():
        hidden = set(explained)
        for code, rule in _rules().items():
            if getattr(rule, "IN_EVERY_ROUND", False) and code not in hidden:
                outcomes = rule.check(dataclasses.replace(runs, replay=later))
                if new := [outcome for outcome in outcomes if isinstance(outcome, Finding)]:
                    found.setdefault(code, new)
                    hidden.update(_consequences(code))
    return found


def judge(runs: Runs) -> tuple[list[Finding], list[Check]]:
    """Every rule's findings, root causes first, and whether each rule reached a conclusion."""
    findings: list[Finding] = []
    checks: list[Check] = []
    explained: dict[str, str] = {}
    behind: dict[str, list[Finding]] | None = None
    for code, rule in _rules().items():
        if hasattr(rule, "applies") and not rule.applies(runs):
            continue
        if reason := simulation.obstacle(code, runs) or xla_replicas.obstacle(runs, code):
            checks.append(Check(code, "skipped", reason, blocks_proof=True))
            continue
        if behind is None and getattr(rule, "IN_EVERY_ROUND", False):
            behind = _behind(runs, explained)
        outcomes = [] if code in explained else _outcomes(rule, runs)
        found = list({(f.location, f.message): f for f in reversed(outcomes) if isinstance(f, Finding)}.values())[::-1]
        consequences = _consequences(code) if found else ()
        found = found or (behind or {}).get(code, [])
        unchecked = [outcome for outcome in outcomes if isinstance(outcome, Unchecked)]
        findings += found
        if any(finding.severity != "note" for finding in found):
            checks.append(Check(code, "failed", found[0].message))
            for other in consequences:
                explained.setdefault(other, code)
        elif code in explained:
            checks.append(Check(code, "skipped", f"it would follow from {explained[code]}"))
        elif unchecked:
            first = max(unchecked, key=lambda outcome: outcome.blocks_proof)
            checks.append(Check(code, "skipped", first.reason, first.blocks_proof))
        elif lack := next(filter(None, (need(runs, rule.PART) for need in getattr(rule, "NEEDS", ()))), None):
            checks.append(Check(code, "skipped", lack))
        else:
            checks.append(Check(code, "passed"))
    return findings, checks
