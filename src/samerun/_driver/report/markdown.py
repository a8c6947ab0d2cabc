"""A result as Markdown, for an issue or a job summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len

from samerun._core.findings import Finding, Result
from samerun._driver.report import coverage, setups, wording
from samerun._driver.report.source import Place, places
from samerun._driver.report.text import code_spans, one_line, visible

_SOURCE_WIDTH = 110
_MARKUP = re.compile(r"[\\`*_\[\]<>&|~#$]|(?<=\w):(?=\w+:|//)|(?<=www)\.")
# GitHub turns these into notifications and links even when they are escaped, but not inside code.
_MENTION = re.compile(r"((?<!\w)(?:@\w|#\d)[\w/@#-]*)")


def to_markdown(result: Result) -> str:
    blocks = [f"## samerun: {result.verdict}", as_sentence(wording.conclusion(result))]
    blocks.append(
        "\n".join(
            f"- **{name}:** {as_code(side.command)} ({as_inline(wording.describe(side))})"
            for name, side in wording.sides(result)
        )
    )
    shown, rest = setups.rows(result)
    if shown:
        blocks += [f"### {setups.CAPTION}", _table(setups.HEADINGS, "---", shown)]
    if rest:
        summary = f"<details><summary>{len(rest):,} more</summary>"
        blocks += [summary, _table(setups.HEADINGS, "---", rest), "</details>"]
    for finding in result.findings:
        blocks += _finding(finding)
    rows = [(row.parts, row.status, row.details) for row in coverage.rows(result)]
    blocks += ["### What was compared", _table(("part", "status", "details"), "---", rows)]
    if steps := coverage.first_steps(result):
        blocks += [coverage.FIRST_STEPS_CAPTION, _table(coverage.FIRST_STEPS_HEADINGS, "--:", steps)]
    if remarks := wording.remarks(result):
        blocks.append(as_items(remarks))
    return "\n\n".join(blocks) + "\n"


def _table(headings: Sequence[str], alignment: str, rows: Iterable[Sequence[str]]) -> str:
    # A table is split at its bars before code spans are read, so a bar needs an escape of its own, even in code.
    body = [[as_inline(cell).replace("|", "\\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, [alignment] * len(headings), *body))


def _finding(finding: Finding) -> Iterator[str]:
    kind = "accepted" if finding.accepted else finding.severity
    yield f"### {kind} {as_code(finding.code)}: {as_inline(finding.message)}"
    for place in places(finding):
        yield as_code(place.address) + (f": {as_inline(place.label)}" if place.label else "")
        if place.excerpt:
            yield _excerpt(place)
    fix = [("fix", wording.fix(finding))] if finding.fix else []
    yield as_items([*wording.sentences(finding), *fix, ("more", f"`samerun rule {finding.code}`")])


def _excerpt(place: Place) -> str:
    assert place.excerpt
    excerpt = place.excerpt.fitted(_SOURCE_WIDTH)
    marks = " " * cell_len(excerpt.before) + ("^" if place.primary else "-") * cell_len(excerpt.marked)
    return _fenced(f"{excerpt.before}{excerpt.marked}{excerpt.after}\n{marks}")


def as_items(items: list[tuple[str, str]]) -> str:
    lines = []
    for key, text in items:
        first, _, rest = text.strip().partition("\n")
        lines.append(f"- **{as_inline(key.strip())}:** {as_inline(first)}")
        # More lines are usually a traceback, whose indentation matters.
        if rest:
            lines += [f"  {line}" for line in _fenced(visible(rest)).split("\n")]
    return "\n".join(lines)


def as_sentence(text: str) -> str:
    return as_inline(text[:1].upper() + text[1:]) + "."


def as_inline(text: str) -> str:
    pieces: list[tuple[str, bool]] = []
    for piece, is_code in code_spans(one_line(text)):
        for index, part in enumerate([piece] if is_code else _MENTION.split(piece)):
            in_span = is_code or index % 2 == 1
            # Two code spans that touch would read as one longer run of backticks.
            if pieces and pieces[-1][1] == in_span:
                pieces[-1] = (pieces[-1][0] + part, in_span)
            elif part:
                pieces.append((part, in_span))
    return "".join(as_code(piece) if is_code else _MARKUP.sub(r"\\\g<0>", piece) for piece, is_code in pieces)


def as_code(text: str) -> str:
    text = one_line(text) or " "
    ticks = "`" * (_longest_run(text) + 1)
    padding = " " if text.strip() and (text[0] in "` " or text[-1] in "` ") else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _fenced(text: str) -> str:
    fence = "`" * max(3, _longest_run(text) + 1)
    return f"{fence}text\n{text}\n{fence}"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
