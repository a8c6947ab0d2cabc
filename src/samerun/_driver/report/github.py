"""A result for a GitHub Actions log: an annotation for each finding, then the whole report."""

import bisect
import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from samerun._core.findings import Finding, Result
from samerun._core.messages import inert
from samerun._driver.report import coverage, wording
from samerun._driver.report.source import places, relative
from samerun._driver.report.terminal import to_text
from samerun._driver.report.text import visible

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}
_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A"})
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", "\n": "%0A", ":": "%3A", ",": "%2C"})
_LOG_WIDTH = 110
# GitHub drops a step's further annotations, and the rest of a longer message.
_MOST_PER_LEVEL = 10
_LONGEST_MESSAGE = 4096
_ELLIPSIS = "..."


def to_github(result: Result, *, fails: bool = False) -> str:
    """`fails` says that the step will fail, which makes "unproven" an error."""
    room = dict.fromkeys(_LEVELS.values(), _MOST_PER_LEVEL)
    verdict = []
    if result.verdict == "unproven":
        doubted = [row for row in coverage.rows(result) if row.status in ("different", "unverified")]
        reasons = [": ".join(filter(None, [f"{row.parts} ({row.status})", row.details])) for row in doubted]
        reasons += [f"{topic}: {text}" for topic, text in wording.remarks(result)]
        level = "error" if fails else "notice"
        verdict.append(_command(level, {"title": "samerun: unproven"}, [wording.conclusion(result), *reasons]))
        room[level] -= 1
    lines = _annotations(result.findings, room)
    # The report quotes the user's text, which the runner must not obey. No text contains its own hash.
    report = to_text(result, _LOG_WIDTH)
    token = hashlib.sha256(report.encode()).hexdigest()[:32]
    return "\n".join([*lines, *verdict, f"::stop-commands::{token}", f"{report}::{token}::\n"])


def _annotations(findings: Sequence[Finding], room: dict[str, int]) -> list[str]:
    """Where a level's findings do not fit into its room, its last annotation lists the rest."""
    totals = Counter(_LEVELS[finding.severity] for finding in findings)
    own = {level: total if total <= room[level] else room[level] - 1 for level, total in totals.items()}
    lines, rest = [], defaultdict(list)
    for finding in findings:
        level = _LEVELS[finding.severity]
        if own[level]:
            own[level] -= 1
            lines.append(_annotation(finding))
        else:
            rest[level].append(f"{finding.code}: {finding.message}")
    for level, listed in rest.items():
        lines.append(_command(level, {"title": f"samerun: {len(listed)} more, in full in the log"}, listed))
    return lines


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
        lines.append(f"fix: {wording.fix(finding)}")
    return _command(_LEVELS[finding.severity], properties, lines)


def _command(level: str, properties: dict[str, str], lines: list[str]) -> str:
    listed = ",".join(f"{name}={visible(value).translate(_PROPERTY_ESCAPES)}" for name, value in properties.items())
    message = _fitted([inert(visible(line)) for line in lines]).translate(_MESSAGE_ESCAPES)
    return f"::{level} {inert(listed)}::{message}"


def _fitted(lines: list[str]) -> str:
    """The longest lines give way, so that the fix at the end stays."""

    def joined(width: int) -> str:
        return "\n".join(line if len(line) <= width else line[:width] + _ELLIPSIS for line in lines)

    def overflows(text: str) -> bool:
        # The runner counts in UTF-16.
        return len(text.encode("utf-16-le")) > 2 * _LONGEST_MESSAGE

    widths = range(_LOG_WIDTH, _LONGEST_MESSAGE + 1)
    if fitting := bisect.bisect_left(widths, True, key=lambda width: overflows(joined(width))):
        return joined(widths[fitting - 1])
    return joined(_LOG_WIDTH)[: _LONGEST_MESSAGE // 2 - len(_ELLIPSIS)] + _ELLIPSIS
