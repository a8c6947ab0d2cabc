"""A result as JSON, format 1. Users' CI reads this: keys may be added, and never changed or removed."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from samerun import __version__
from samerun._core.findings import Finding, Library, Location, Result
from samerun._driver.report.source import relative

FORMAT = 1


def to_json(result: Result) -> str:
    return dump(
        {
            "verdict": result.verdict,
            "findings": [finding_fields(finding) for finding in result.findings],
            "checks": [asdict(check) for check in result.checks],
            "coverage": [asdict(row) for row in result.coverage],
            "exhaustive": result.is_exhaustive,
            "first_steps": [asdict(step) for step in result.first_steps],
            "sides": {
                "reference": asdict(result.reference) if result.reference else None,
                "candidate": asdict(result.candidate),
            },
            "setup_differences": [asdict(difference) for difference in result.setup_differences],
            "notices": result.notices,
            "proof": result.proof,
        }
    )


def dump(document: Mapping[str, Any]) -> str:
    """`document` under the format number, as strict JSON: NaN and the infinities become null."""
    text = json.dumps(_plain({"format": FORMAT, "version": __version__, **document}), indent=2, allow_nan=False)
    # The same value to a parser, and no `##[command]` to a CI runner that sees it printed.
    return text.replace("##", "#\\u0023") + "\n"


def finding_fields(finding: Finding) -> dict[str, Any]:
    return {
        "code": finding.code,
        "severity": finding.severity,
        "message": finding.message,
        "location": _location(finding.location) if finding.location else None,
        "evidence": finding.evidence,
        "fix": finding.fix,
        "fix_tried": finding.tried,
        "label": finding.label,
        "accepted": finding.accepted,
        "related": [{"location": _location(other.location), "label": other.label} for other in finding.related],
        "library": _library(finding.library) if finding.library else None,
    }


def _location(location: Location) -> dict[str, Any]:
    columns = {"column": location.column, "end_column": location.end_column}
    return {"file": relative(location.file), "line": location.line, **columns}


def _library(library: Library) -> dict[str, Any]:
    return {**vars(library), "location": _location(library.location)}


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # numpy's scalars and arrays.
    return _plain(value.tolist()) if hasattr(value, "tolist") else value
