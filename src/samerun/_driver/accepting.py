"""Turn the findings that the user has accepted into notes."""

import contextlib
import functools
import linecache
import re
import tokenize
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from samerun._core.findings import Finding, Result

_COMMENT = re.compile(r"#\s*samerun\s*:\s*accept\s*\[([^\]]*)\]", re.IGNORECASE)


def apply_accepted(result: Result, codes: Collection[str]) -> Result:
    """Accept findings by code, or by a `# samerun: accept[code]` comment on their line or a related one."""
    comments = functools.cache(_accepted_by_line)

    def is_accepted(finding: Finding) -> bool:
        places = (finding.location, *(related.location for related in finding.related))
        return finding.code in codes or any(
            finding.code in comments(place.file).get(place.line, ()) for place in places if place
        )

    findings = tuple(
        replace(finding, severity="note", accepted=True) if is_accepted(finding) else finding
        for finding in result.findings
    )
    # Their parts stay different: a difference that the user can live with is still a difference.
    return replace(result, findings=findings)


def _accepted_by_line(file: str) -> dict[int, set[str]]:
    """A comment covers its whole statement, since a formatter that splits a line moves the comment."""
    if Path(file).exists() and not Path(file).is_file():
        return {}
    linecache.checkcache(file)
    lines = iter(linecache.getlines(file))
    accepted: dict[int, set[str]] = {}
    codes: set[str] = set()
    first: int | None = None
    # The file may have been edited since the run, and no longer be Python.
    with contextlib.suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(lambda: next(lines, "")):
            if token.type == tokenize.COMMENT:
                if first is not None:
                    codes.update(re.findall(r"[\w-]+", " ".join(_COMMENT.findall(token.string)).lower()))
            elif token.type == tokenize.NEWLINE:
                if codes and first is not None:
                    accepted.update(dict.fromkeys(range(first, token.start[0] + 1), codes))
                first, codes = None, set()
            elif first is None and token.string.strip():
                first = token.start[0]
    return accepted
