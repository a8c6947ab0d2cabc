"""Tables as people and spreadsheets save them."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samerun._core.errors import SamerunError
from samerun._driver.text import decode
from samerun._driver.trials.names import words

MEGABYTE = 1_000_000

_DELIMITERS = ",;\t|"
# A header is looked for in this many rows.
_TITLE_ROWS = 1000
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_SUMMARIES = {"total", "totals", "sum", "subtotal", "mean", "average", "avg", "median", "std", "stdev", "sd"}


class Row(NamedTuple):
    """`is_cut` marks a last row that lacks both its later cells and its line end, as a killed writer leaves it."""

    line: int
    cells: list[str]
    is_cut: bool = False

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    """Each call of `rows` reads them anew, so that a long table is never held whole. An empty row has no cells."""

    file: Path
    delimiter: str
    header: list[str]
    rows: Callable[[], Iterable[Row]]


def require_at_most(file: Path, limit: int, advice: str) -> None:
    try:
        size = file.stat().st_size
    except OSError as error:
        raise SamerunError(f"cannot read {file}: {error.strerror}.") from None
    if size > limit:
        raise SamerunError(f"{file} has {size / MEGABYTE:,.0f} MB, and the limit is {limit // MEGABYTE:,} MB. {advice}")


def read_text(file: Path, limit: int, advice: str) -> str:
    require_at_most(file, limit, advice)
    try:
        with file.open("rb") as stream:
            content = stream.read(limit + 1)
    except OSError as error:
        raise SamerunError(f"cannot read {file}: {error.strerror}.") from None
    if len(content) > limit:
        raise SamerunError(f"{file} goes on past the limit of {limit // MEGABYTE:,} MB. {advice}")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SamerunError(f"{file} is a workbook or an archive, not text. Save the sheet as CSV.")
    if is_mac_sidecar(file):
        raise SamerunError(f"{file} holds only what macOS notes about {file.name[2:]}. Name that file.")
    # A crash can leave a file padded with zeros, and DOS ends one with Ctrl-Z.
    return decode(content).replace("\0", "").rstrip("\x1a")


def is_mac_sidecar(file: Path) -> bool:
    return file.name.startswith("._")


def find_table(file: Path, text: str, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The table that starts at the first row for which `is_header` holds, whichever its delimiter."""
    headers = []
    for delimiter in _DELIMITERS:
        rows = itertools.islice(_rows(file, text, delimiter), _TITLE_ROWS)
        if header := next((row for row in rows if row.cells and is_header(row.cells)), None):
            headers.append((delimiter, header))
    if not headers:
        return None
    delimiter, header = max(headers, key=lambda found: len(found[1].cells))

    def below() -> Iterator[Row]:
        for row in _rows(file, text, delimiter, len(header.cells)):
            # A header comes again where files were joined, or where each run appended to one.
            if row.line <= header.line or row.cells == header.cells:
                continue
            if len(row.cells) > len(header.cells):
                hint = " A decimal comma needs quotes, or semicolons between the columns." * (delimiter == ",")
                raise SamerunError(
                    f"{file}, line {row.line}: {len(row.cells)} values under {len(header.cells)} headings.{hint}"
                )
            yield row

    return Table(file, delimiter, header.cells, below)


def is_summary(cells: list[str]) -> bool:
    """Whether a row is a spreadsheet's total or mean of the rows above it."""
    return any(words(cell) and set(words(cell)) <= _SUMMARIES | {"grand"} for cell in cells)


def _rows(file: Path, text: str, delimiter: str, width: int = 0) -> Iterator[Row]:
    lines = (line[0] for line in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    clean: Callable[[str], str] = str.strip if text.isascii() else _clean
    open_line = 0 if not width or text.endswith(("\n", "\r")) else sum(1 for _ in _LINE.finditer(text))
    try:
        for given in reader:
            cells = list(map(clean, given))
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0][:1].isalnum() and _is_decoration(cells):
                continue
            if cells or len(given) > 1 or given == [""]:
                yield Row(reader.line_num, cells, reader.line_num == open_line and len(given) < width)
    except csv.Error as error:
        raise SamerunError(f"{file}, line {reader.line_num}: {error}.") from None


def _is_decoration(cells: list[str]) -> bool:
    joined = "".join(cells)
    return (len(joined) > 2 and not joined.strip("-=:+ ")) or (len(cells) == 1 and joined.startswith("#"))


def _clean(cell: str) -> str:
    if not cell.isascii():
        cell = "".join(c for c in unicodedata.normalize("NFKC", cell) if unicodedata.category(c) != "Cf")
    return cell.strip()
