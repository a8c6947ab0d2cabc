"""Numbers as people and spreadsheets write them in a table."""

import itertools
import re
from collections.abc import Iterable, Sequence

from samerun._core.errors import SamerunError
from samerun._driver.trials.tables import Table

_PLAIN = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
# 1,234 and 1.234 are a thousand in one country and about one in another.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUP_MARK = re.compile(r"(?<=\d)[ '\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
}
# Spreadsheets mark a number that is kept as text with an apostrophe or a formula. Scripts log a tensor's repr.
_WRAPPED = re.compile(r"""'(.*)|="(.*)"|(?:tensor|np\.float\d+)\(([^,()]*)(?:, .*)?\)""")
_WITNESS_ROWS = 1000


def number(text: str, mark: str = ".") -> float | None:
    """The value of a cell whose decimal mark is `mark`. A percentage keeps its scale: 84% is 84."""
    if mark == "." and _PLAIN.fullmatch(text):
        return float(text)
    bare, group = _bare(text), "," if mark == "." else "."
    if group in bare:
        if not _GROUPED[mark].fullmatch(bare):
            return None
        bare = bare.replace(group, "")
    bare = bare.replace(",", ".")
    return float(bare) if _PLAIN.fullmatch(bare) else None


def is_number(text: str) -> bool:
    return number(text) is not None or number(text, ",") is not None


def column_numbers(table: Table, lines: Sequence[int], cells: Sequence[str]) -> list[float | None]:
    """A column's values, with None for each cell that is no number. The column has one decimal mark."""
    mark = _decimal_mark(table, lines, cells)
    return [number(cell, mark) if cell else None for cell in cells]


def _decimal_mark(table: Table, lines: Sequence[int], cells: Sequence[str]) -> str:
    own = _marks(zip(lines, cells, strict=True))
    if len(own) == 2:
        (first_line, first), (second_line, second) = sorted(own.values())
        raise SamerunError(
            f"{table.file}: {first!r} on line {first_line} and {second!r} on line {second_line} have different "
            "decimal marks. Use one mark in the whole column."
        )
    if own:
        return next(iter(own))
    marked = ((line, cell) for line, cell in zip(lines, cells, strict=True) if "." in cell or "," in cell)
    unclear = [(line, cell) for line, cell in marked if _EITHER.fullmatch(_bare(cell))]
    if not unclear:
        return "."
    others = _marks((row.line, cell) for row in itertools.islice(table.rows(), _WITNESS_ROWS) for cell in row.cells)
    if len(others) == 1:
        return next(iter(others))
    if table.delimiter != ";" and all("." in cell for _, cell in unclear):
        return "."
    line, text = unclear[0]
    raise SamerunError(
        f"{table.file}, line {line}: {text!r} could have a decimal mark or a thousands separator. "
        "Write the column with no thousands separators, or with another number of decimals than three."
    )


def _bare(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").removesuffix("%").strip()
    if wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[wrapped.lastindex or 0]
    return _GROUP_MARK.sub("", text)


def _marks(cells: Iterable[tuple[int, str]]) -> dict[str, tuple[int, str]]:
    """Each decimal mark that some cell leaves no doubt about, with the first such cell."""
    found: dict[str, tuple[int, str]] = {}
    for line, text in cells:
        if ("." in text and ("." not in found or text.count(".") > 1)) or (
            "," in text and ("," not in found or "." in text or text.count(",") > 1)
        ):
            fitting = [mark for mark in ".," if number(text, mark) is not None]
            if len(fitting) == 1:
                found.setdefault(fitting[0], (line, text))
    return found
