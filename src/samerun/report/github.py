"""A result for a GitHub Actions log: an annotation for each finding, then the whole report."""

import hashlib
import os
from pathlib import Path

from samerun.findings import Finding, Result
from samerun.report import coverage, wording
from samerun.report.source import places, relative
from samerun.report.terminal import to_text
from samerun.report.text import visible

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A"})
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A", ":": "%3A", ",": "%2C"})
_LOG_WIDTH = 110


def to_github(result: Result) -> str:
    lines = [_annotation(finding) for finding in result.findings]
    if result.verdict == "unproven":
        doubted = [row for row in coverage.rows(result) if row.status in ("different", "unverified")]
        reasons = [": ".join(filter(None, [f"{row.parts} ({row.status})", row.details])) for row in doubted]
        reasons += [f"{topic}: {text}" for topic, text in wording.remarks(result)]
        lines.append(_command("notice", {"title": "samerun: unproven"}, [wording.conclusion(result), *reasons]))
    # The report quotes the user's text, which the runner must not obey. No text contains its own hash.
    report = to_text(result, _LOG_WIDTH)
    token = hashlib.sha256(report.encode()).hexdigest()[:32]
    return "\n".join([*lines, f"::stop-commands::{token}", f"{report}::{token}::\n"])


def _annotation(finding: Finding) -> str:
    properties = {}
    shown = places(finding)
    if finding.location:
        # GitHub wants paths from the repository's root, wherever the step runs.
        workspace = os.environ.get("GITHUB_WORKSPACE")
        properties["file"] = relative(finding.location.file, Path(workspace) if workspace else None)
        properties["line"] = str(finding.location.line)
        if shown[0].column:
            properties["col"] = str(shown[0].column)
    properties["title"] = f"samerun: {finding.code}" + (" (accepted)" if finding.accepted else "")
    lines = [finding.message, *(f"{key}: {text}" for key, text in wording.sentences(finding))]
    lines += [f"{place.address}: {place.label}" for place in shown if not place.primary]
    if finding.fix:
        lines.append(f"fix: {finding.fix}")
    return _command(_LEVELS[finding.severity], properties, lines)


def _command(level: str, properties: dict[str, str], lines: list[str]) -> str:
    listed = ",".join(f"{name}={visible(value).translate(_PROPERTY_ESCAPES)}" for name, value in properties.items())
    message = visible("\n".join(lines)).translate(_MESSAGE_ESCAPES)
    return f"::{level} {listed}::{message}"
