"""A result as compiler-style text."""

import functools
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from samerun._core.findings import PARTS, Finding, Result
from samerun._core.messages import inert
from samerun._driver.report import coverage, setups, wording
from samerun._driver.report.source import Place, places
from samerun._driver.report.text import one_line, readable_width, wrap

_ALIGNED_KEY = 26
_FRAME = "bold blue"
_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "different": "bold red",
    "unproven": "bold yellow",
    "same": "bold green",
}
_STATUS_STYLES = {"equal": "green", "different": "red", "unverified": "yellow", "absent": "dim"}
_STATUS_COLUMN = max(map(len, _STATUS_STYLES)) + 2
_PART_COLUMN = max(map(len, PARTS)) + 2
_NARROWEST_DETAILS = 32


def to_terminal(result: Result, stream: TextIO) -> str:
    """The report at the terminal's width, in colour where `stream` is a terminal that wants it."""
    return _styled(functools.partial(_lines, result), stream)


def so_far(result: Result, stream: TextIO) -> str:
    """Each finding in brief, for while the check goes on."""

    def lines(width: int) -> Iterator[Text]:
        yield from map(Text, wrap("The records already show this. The replay may add to it, or clear it.", width))
        for finding in result.findings:
            heading = Text(f"  {one_line(wording.heading(finding))}: ", _STYLES[finding.severity])
            where = "".join(f" ({place.address})" for place in places(finding) if place.primary)
            yield from labelled(heading, finding.message + where, width, indent=4)

    return _styled(lines, stream)


def _styled(lines_at: Callable[[int], Iterator[Text]], stream: TextIO) -> str:
    console = Console(file=stream)
    lines = lines_at(readable_width(console.width))
    if console.no_color:
        return _plain(lines)
    with console.capture() as styled:
        console.print(Text("\n").join(lines), soft_wrap=True)
    return styled.get()


def _plain(lines: Iterator[Text]) -> str:
    return inert("".join(line.plain + "\n" for line in lines))


def to_text(result: Result, width: int = 80) -> str:
    """The report with no colour."""
    return _plain(_lines(result, width))


def labelled(label: Text, text: str, width: int, *, indent: int | None = None, style: str = "") -> Iterator[Text]:
    """`text` after `label`, wrapped with a hanging indent."""
    first, *rest = wrap(text, width - label.cell_len)
    yield Text.assemble(label, (first, style))
    margin = " " * (label.cell_len if indent is None else indent)
    for line in rest:
        yield Text(margin + line if line else "", style)


def _lines(result: Result, width: int) -> Iterator[Text]:
    for name, side in wording.sides(result):
        yield from labelled(Text(f"{name}: ", "bold"), side.command, width)
        yield from labelled(Text(" " * (len(name) + 2)), wording.describe(side), width)
    if result.setup_differences:
        yield Text()
        yield from _setups(result, width)
    for finding in result.findings:
        yield Text()
        yield from _finding(finding, width)
    if steps := coverage.first_steps(result):
        yield Text()
        yield from _first_steps(steps, width)
    yield Text()
    for row in coverage.rows(result):
        yield from _row(row, width)
    if remarks := wording.remarks(result):
        yield Text()
    for topic, text in remarks:
        yield from labelled(Text(f"{topic}: ", "bold"), text, width)
    yield Text()
    yield from labelled(Text(f"{result.verdict}: ", _STYLES[result.verdict]), wording.conclusion(result), width)


def _setups(result: Result, width: int) -> Iterator[Text]:
    shown, rest = setups.rows(result)
    table = [tuple(map(one_line, row)) for row in (setups.HEADINGS, *shown)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    yield Text(f"{setups.CAPTION}:", "bold")
    if sum(widths) + 2 * len(widths) <= width:
        for number, row in enumerate(table):
            line = "".join("  " + set_cell_size(cell, room) for cell, room in zip(row, widths, strict=True))
            yield Text(line.rstrip(), "" if number else "bold")
    else:
        for name, theirs, own in table[1:]:
            lines = wrap(f"{name}: {own} here, {theirs} on the reference", width - 4)
            yield from (Text("  " * (1 + bool(number)) + line) for number, line in enumerate(lines))
    if rest:
        yield from labelled(Text("  "), f"and {setups.summary(rest)} (all are in --json and --html)", width)


def _first_steps(steps: list[tuple[str, ...]], width: int) -> Iterator[Text]:
    yield from map(Text, wrap(coverage.FIRST_STEPS_CAPTION, width))
    upper, _, lower = zip(*(heading.rpartition(" ") for heading in coverage.FIRST_STEPS_HEADINGS), strict=True)
    table = [upper, lower, *steps]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for number, cells in enumerate(table):
        line = "  ".join(cell.rjust(room) for cell, room in zip(cells, widths, strict=True))
        yield Text(line, "bold" if number < 2 else "")


def _row(row: coverage.Row, width: int) -> Iterator[Text]:
    status = Text.assemble((row.status.ljust(_STATUS_COLUMN), _STATUS_STYLES[row.status]))
    margin = _STATUS_COLUMN + _PART_COLUMN * (width - _STATUS_COLUMN - _PART_COLUMN >= _NARROWEST_DETAILS)
    if row.details and _STATUS_COLUMN + len(row.parts) < margin:
        yield from labelled(Text.assemble(status, (row.parts.ljust(_PART_COLUMN), "bold")), row.details, width)
        return
    yield from labelled(status, row.parts, width, style="bold")
    if row.details:
        yield from labelled(Text(" " * margin), row.details, width)


def _finding(finding: Finding, width: int) -> Iterator[Text]:
    style = _STYLES[finding.severity]
    shown = places(finding)
    gutter = max([2, *(len(str(place.line)) for place in shown)])
    heading = Text(one_line(wording.heading(finding)) + ": ", style)
    yield from labelled(heading, finding.message, width, indent=gutter + 3, style="bold")
    for place in shown:
        yield from _place(place, gutter, width, style if place.primary else _FRAME)

    evidence = [(one_line(key) + ": ", text) for key, text in wording.sentences(finding)]
    column = max((cell_len(key) for key, _ in evidence if cell_len(key) <= min(_ALIGNED_KEY, width // 2)), default=0)
    notes = [(key + " " * (column - cell_len(key)), text) for key, text in evidence]
    if finding.fix:
        notes.append(("fix: ", wording.fix(finding)))
    notes.append(("more: ", f"samerun rule {finding.code}"))
    for key, text in notes:
        label = Text.assemble((" " * gutter + " = ", _FRAME), (key, "bold"))
        yield from labelled(label, text, width, indent=None if cell_len(key) <= _ALIGNED_KEY else gutter + 5)


def _place(place: Place, gutter: int, width: int, style: str) -> Iterator[Text]:
    yield Text.assemble((" " * gutter + ("--> " if place.primary else "::: "), _FRAME), place.address)
    bar = Text(" " * gutter + " | ", _FRAME)
    room = width - bar.cell_len
    if place.excerpt is None:
        if place.label:
            yield from (Text.assemble(bar, (line, style)) for line in wrap(place.label, room))
        return
    excerpt = place.excerpt.fitted(room)
    yield bar[:-1]
    yield Text.assemble((f"{place.line:>{gutter}} | ", _FRAME), excerpt.before, excerpt.marked, excerpt.after)
    offset = cell_len(excerpt.before)
    marks = " " * offset + ("^" if place.primary else "-") * max(1, cell_len(excerpt.marked))
    if len(marks) + 1 + cell_len(place.label) <= room:
        lines = [f"{marks} {place.label}".rstrip()]
    else:
        offset = max(0, min(offset, room - cell_len(place.label)))
        lines = [marks, *(" " * offset + line for line in wrap(place.label, room - offset) if line)]
    yield from (Text.assemble(bar, (line, style)) for line in lines)
