"""One file for each finding code: a pure function from records to findings, with its explanation as its docstring.

A rule's module has `check(runs)` and `ORDER`, which is lower for causes nearer the root. It may list in `EXPLAINS`
the codes that are mere consequences of it, which are then left out. A rule whose evidence is only
gathered on demand has `applies(runs)` too, and is not listed among the checks where that is false.
"""

import functools
import importlib
import pkgutil
from collections.abc import Collection
from types import ModuleType

from samerun.evidence import simulation, xla_replicas
from samerun.findings import Check, Finding
from samerun.record.run import Runs
from samerun.rules._kit import Unchecked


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


def judge(runs: Runs) -> tuple[list[Finding], list[Check]]:
    """Every rule's findings, root causes first, and whether each rule reached a conclusion."""
    findings: list[Finding] = []
    checks: list[Check] = []
    explained: dict[str, str] = {}
    for code, rule in _rules().items():
        if hasattr(rule, "applies") and not rule.applies(runs):
            continue
        if reason := simulation.obstacle(code, runs) or xla_replicas.obstacle(runs, code):
            checks.append(Check(code, "skipped", reason, blocks_proof=True))
            continue
        if code in explained:
            checks.append(Check(code, "skipped", f"it would follow from {explained[code]}"))
            continue
        outcomes = list(rule.check(runs))
        found = list({(f.location, f.message): f for f in reversed(outcomes) if isinstance(f, Finding)}.values())[::-1]
        unchecked = [outcome for outcome in outcomes if isinstance(outcome, Unchecked)]
        findings += found
        if any(finding.severity != "note" for finding in found):
            checks.append(Check(code, "failed", found[0].message))
            for other in _consequences(code):
                explained.setdefault(other, code)
        elif unchecked:
            first = max(unchecked, key=lambda outcome: outcome.blocks_proof)
            checks.append(Check(code, "skipped", first.reason, first.blocks_proof))
        else:
            checks.append(Check(code, "passed"))
    return findings, checks
