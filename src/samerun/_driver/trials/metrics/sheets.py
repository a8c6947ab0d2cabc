"""A CSV log as records. Only the columns that bear on the wanted metric are kept."""

import collections
import itertools
from collections.abc import Iterator
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._driver.trials.metrics.records import Blank, Cell, Unreadable, collect, is_clock, is_group, names_metrics
from samerun._driver.trials.metrics.series import Series
from samerun._driver.trials.names import ends_with, matching, position_kind, words
from samerun._driver.trials.numerals import column_numbers, is_number, number
from samerun._driver.trials.tables import Row, Table, find_table, is_summary

# A file with more columns holds predictions.
_MOST_COLUMNS = 5000
_SAMPLED_ROWS = 200


def read_sheet(file: Path, text: str, source: str, wanted: str) -> tuple[list[Series], int | None]:
    """The series, and the number of a last line that is cut off."""
    table = _table(file, text, wanted)
    if table is None or len(table.header) > _MOST_COLUMNS:
        return [], None
    sheet = _Sheet(table, wanted)
    found = collect(sheet.records(), source, wanted, sheet.beside)
    for series in found:
        is_labelled = series.name not in table.header
        series.percent = any(series.name.endswith(n) if is_labelled else series.name == n for n in sheet.percentages)
    return found, sheet.cut_line


def _table(file: Path, text: str, wanted: str) -> Table | None:
    def is_header(cells: list[str]) -> bool:
        named = [cell for cell in cells if cell]
        exact = any(words(cell) == words(wanted) for cell in named)
        return (exact or len(named) > 1) and not any(map(is_number, named))

    def is_long(cells: list[str]) -> bool:
        return any(map(names_metrics, cells)) and ("value",) in map(words, cells)

    return (
        find_table(file, text, lambda cells: (is_long(cells) or bool(matching(wanted, cells))) and is_header(cells))
        or find_table(file, text, is_header)
        or find_table(file, text, lambda cells: bool(matching(wanted, cells)))
    )


def _is_text(cells: list[str]) -> bool:
    """One `n/a` does not make a column of numbers a column of labels."""
    return sum(-1 if is_number(cell) else 1 for cell in cells if cell) > 0


class _Sheet:
    def __init__(self, table: Table, wanted: str) -> None:
        self._table, self._wanted, header = table, wanted, table.header
        self.beside: dict[str, set[str]] = collections.defaultdict(set)
        self.percentages: set[str] = set()
        self.cut_line: int | None = None
        sample = list(itertools.islice(table.rows(), _SAMPLED_ROWS))
        columns = [index for index, name in enumerate(header) if words(name)]
        self._positions = [index for index in columns if position_kind(header[index])]
        self._names = next((index for index in columns if names_metrics(header[index])), None)
        long_values = [index for index in columns if self._names is not None and words(header[index]) == ("value",)]
        self._long_value = long_values[0] if long_values else None
        self._metrics = [index for index in columns if index in long_values or self._is_wanted(header[index])]
        rest = [index for index in columns if index not in (*self._positions, *self._metrics)]
        self._labels = [
            index for index in rest if is_group(header[index]) or _is_text([row.cell(index) for row in sample])
        ]
        self._measures = [index for index in (*rest, *self._metrics) if index not in self._labels]
        self._lines: list[int] = []
        self._filled: list[frozenset[str]] = []
        self._cells: dict[int, list[str]] = {index: [] for index in (*self._positions, *self._metrics, *self._labels)}
        self._latest: dict[tuple[bool, ...], Row] = {}
        self._read_rows()

    def _is_wanted(self, name: str) -> bool:
        return bool(words(name)) and (ends_with(name, self._wanted) or ends_with(self._wanted, name))

    def _read_rows(self) -> None:
        header = self._table.header
        filled_by_shape: dict[tuple[bool, ...], frozenset[str]] = {}
        is_placed, first_cells = False, set[str]()
        for row in self._table.rows():
            if row.is_cut:
                self.cut_line = row.line
                continue
            cells = row.cells + [""] * (len(header) - len(row.cells))
            if any(cells[index][:1].isdigit() for index in self._positions):
                is_placed = True
            elif (is_placed and is_summary(cells)) or (self._positions and not row.cells):
                # A row of totals or means under the log has no step or epoch, and nor has a row of padding.
                continue
            elif len(row.cells) == 1 < len(header) and not (is_number(cells[0]) or cells[0] in first_cells):
                continue
            if 0 in self._labels:
                first_cells.add(cells[0])
            shape = tuple(map(bool, cells))
            if shape not in filled_by_shape:
                names = (header[index] for index in self._measures if shape[index])
                filled_by_shape[shape] = frozenset(name for name in names if not is_clock(name))
            self._latest[shape] = row
            self._lines.append(row.line)
            self._filled.append(filled_by_shape[shape])
            for index, column in self._cells.items():
                column.append(cells[index])
        for filled in filled_by_shape.values():
            for index in self._metrics:
                if header[index] in filled:
                    self.beside[header[index]] |= filled

    def records(self) -> Iterator[dict[str, Cell]]:
        header = self._table.header
        columns = {index: self._column(index) for index in self._cells}
        self._cells, self._lines, self._filled = {}, [], []
        for cells in zip(*columns.values(), strict=True):
            record = {header[index]: cell for index, cell in zip(columns, cells, strict=True) if cell != ""}
            if self._names is not None and self._long_value is not None:
                name = str(record.pop(header[self._names], ""))
                value = record.pop(header[self._long_value])
                if self._is_wanted(name) or isinstance(value, float):
                    record[name] = Blank(frozenset()) if isinstance(value, Blank) else value
            yield record
        unkept = [index for index in self._measures if index not in columns]
        for row in sorted(self._latest.values()):
            values = {header[index]: number(row.cell(index)) or number(row.cell(index), ",") for index in unkept}
            yield {name: value for name, value in values.items() if value is not None}

    def _column(self, index: int) -> list[Cell]:
        heading, cells = self._table.header[index], self._cells[index]
        if index in self._labels:
            return [f"{heading} {cell}" if cell.isdecimal() else cell for cell in cells]
        try:
            values = column_numbers(self._table, self._lines, cells)
        except SamerunError as error:
            return [Unreadable(str(error))] * len(cells)
        if index not in self._metrics:
            return ["" if value is None else value for value in values]
        names = self._cells.get(self._names, []) if index == self._long_value and self._names is not None else []
        marked = (row for row, cell in enumerate(cells) if "%" in heading or cell.endswith("%"))
        self.percentages.update(names[row] if names else heading for row in marked)
        blanks = {filled: Blank(filled) for filled in set(self._filled)}
        return [
            value if value is not None else self._unreadable(line, cell, heading) if cell else blanks[filled]
            for value, cell, line, filled in zip(values, cells, self._lines, self._filled, strict=True)
        ]

    def _unreadable(self, line: int, cell: str, heading: str) -> Unreadable:
        return Unreadable(f"{self._table.file}, line {line}: {cell[:80]!r} under `{heading}` is not a number.")
