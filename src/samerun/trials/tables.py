"""Tables of numbers as people and spreadsheets save them."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samerun.errors import SamerunError

_DELIMITERS = ",;\t|"
_PLAIN = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
# 1,234 and 1.234 are a thousand in one country and about one in another.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUP_MARK = re.compile(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class Table:
    file: Path
    delimiter: str
    header: list[str]
    rows: list[Row]

    def numbers(self, column: int) -> list[float | None]:
        """A column's values, with None for each cell that is no number. The column has one decimal mark."""
        mark = self._decimal_mark(column)
        return [number(row.cell(column), mark) for row in self.rows]

    def _decimal_mark(self, column: int) -> str:
        own = _marks((row.line, row.cell(column)) for row in self.rows)
        if len(own) == 2:
            (first_line, first), (second_line, second) = sorted(own.values())
            raise SamerunError(
                f"{self.file}: {first!r} on line {first_line} and {second!r} on line {second_line} have different "
                "decimal marks. Use one mark in the whole column."
            )
        unclear = [row for row in self.rows if _EITHER.fullmatch(_bare(row.cell(column)))]
        if own or not unclear:
            return next(iter(own), ".")
        others = _marks((row.line, cell) for row in self.rows for cell in row.cells)
        if len(others) == 1:
            return next(iter(others))
        if self.delimiter != ";" and all("." in row.cell(column) for row in unclear):
            return "."
        text = unclear[0].cell(column)
        raise SamerunError(
            f"{self.file}, line {unclear[0].line}: {text!r} could have a decimal mark or a thousands separator. "
            "Write the column with no thousands separators, or with another number of decimals than three."
        )


def number(text: str, mark: str = ".") -> float | None:
    """The value of a cell whose decimal mark is `mark`. A percentage keeps its scale: 84% is 84."""
    bare, group = _bare(text), re.escape("," if mark == "." else ".")
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(?:{group}\d{{3}})+(?:{re.escape(mark)}\d*)?", bare):
        bare = re.sub(group, "", bare)
    elif re.search(group, bare):
        return None
    bare = bare.replace(",", ".")
    return float(bare) if _PLAIN.fullmatch(bare) else None


def _bare(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").removesuffix("%").strip()
    # Spreadsheets mark a number that is kept as text with an apostrophe or a formula.
    return _GROUP_MARK.sub("", re.sub(r'^\'|^="(.*)"$', lambda match: match[1] or "", text))


def _marks(cells: Iterable[tuple[int, str]]) -> dict[str, tuple[int, str]]:
    """Each decimal mark that some cell leaves no doubt about, with the first such cell."""
    found: dict[str, tuple[int, str]] = {}
    for line, text in cells:
        if "." in text or "," in text:
            fitting = [mark for mark in ".," if number(text, mark) is not None]
            if len(fitting) == 1:
                found.setdefault(fitting[0], (line, text))
    return found


def read_text(file: Path) -> str:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise SamerunError(f"cannot read {file}: {error.strerror}.") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SamerunError(f"{file} is a workbook or an archive, not text. Save the sheet as CSV.")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content[:2]:
        return content.decode("utf-16-le" if content[0] else "utf-16-be", errors="replace")
    try:
        return content.decode("utf-8-sig").rstrip("\x1a")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def read_table(file: Path, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The table that starts at the first row for which `is_header` holds, whichever its delimiter."""
    text = read_text(file)
    headers = []
    for delimiter in _DELIMITERS:
        rows = _rows(file, text, delimiter)
        if header := next((row for row in rows if is_header(row.cells)), None):
            headers.append((len(header.cells), delimiter, header, rows))
    if not headers:
        return None
    _, delimiter, header, rows = max(headers, key=lambda found: found[0])
    # A header comes again where files were joined, or where each run appended to one.
    return Table(file, delimiter, header.cells, [row for row in rows if row.cells != header.cells])


def _rows(file: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text.replace("\0", ""), newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [_clean(cell) for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            is_rule = len("".join(cells)) > 2 and not "".join(cells).strip("-=:+ ")
            if cells and not is_rule and not (len(cells) == 1 and cells[0].startswith(("#", "sep="))):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise SamerunError(f"{file}, line {reader.line_num}: {error}.") from None


def _clean(cell: str) -> str:
    if not cell.isascii():
        cell = "".join(c for c in unicodedata.normalize("NFKC", cell) if unicodedata.category(c) != "Cf")
    return cell.strip()
