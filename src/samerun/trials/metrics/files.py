"""Metrics in the files that a run wrote: JSON, JSON Lines, CSV and TensorBoard events."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samerun.errors import SamerunError
from samerun.trials.metrics.events import read_events
from samerun.trials.metrics.printed import read_printed
from samerun.trials.metrics.series import Series, collect, matching, position_kind, words
from samerun.trials.tables import Table, number, read_table, read_text

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
# Far above any log's size, and below that of a tokenizer or a file of predictions.
_MOST_NAMES, _MOST_COLUMNS = 5000, 500
_NAME_COLUMNS = {("metric",), ("name",), ("tag",), ("key",)}
_BETWEEN_DOCUMENTS = re.compile(r"[\s,]*")


def is_events(file: Path) -> bool:
    return "tfevents" in file.name


def may_hold_metrics(file: Path) -> bool:
    return is_events(file) or file.suffix.lower() in (*_JSON, *_TABLES)


def read_file(file: Path, source: str, wanted: str) -> list[Series]:
    """All series in `file`. `wanted` helps to find a table's header. An unknown kind is read as printed text."""
    if is_events(file):
        return collect(read_events(file.read_bytes()), source)
    if file.suffix.lower() in _JSON:
        return collect((record for document in json_documents(file) for record in _records(document)), source)
    if file.suffix.lower() in _TABLES:
        return _read_csv(file, source, wanted)
    return [Series(series.name, source, series.points, series.percent) for series in read_printed(read_text(file))]


def json_documents(file: Path) -> list[Any]:
    """The one document of a JSON file, or the many of JSON Lines."""
    text, documents, at = read_text(file), [], 0
    decoder = json.JSONDecoder()
    while (gap := _BETWEEN_DOCUMENTS.match(text, at)) and gap.end() < len(text):
        try:
            document, at = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise SamerunError(f"{file}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise SamerunError(f"{file} is nested too deeply, or has too long a number.") from None
        documents.append(document)
    return documents


def _records(node: Any, prefix: str = "") -> Iterator[dict[str, float]]:
    if isinstance(node, list):
        for item in node:
            if isinstance(item, dict):
                yield from _records(item, prefix)
    elif isinstance(node, dict) and isinstance(node.get("log_history"), list):
        # Trainer's state file. Its other keys are settings.
        yield from _records(node["log_history"])
    elif isinstance(node, dict) and len(node) <= _MOST_NAMES:
        leaves = dict(_leaves(node, prefix))
        columns = {name: value for name, value in leaves.items() if isinstance(value, list)}
        for name, column in columns.items():
            yield from _records(column, "" if len(columns) == 1 else f"{name}.")
        for index in range(max(map(len, columns.values()), default=0)):
            yield _numeric({name: column[index] for name, column in columns.items() if index < len(column)})
        yield _numeric(leaves)


def _leaves(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if not isinstance(value, dict):
            yield key if position_kind(key) else prefix + key, value
        elif len(value) <= _MOST_NAMES:
            yield from _leaves(value, f"{prefix}{key}.")


def _numeric(record: dict[str, Any]) -> dict[str, float]:
    # Several encoders write NaN as null. Leaving it out would pass an earlier value off as the last.
    texts = {name: "nan" if value is None else value for name, value in record.items()}
    numbers = {name: number(str(text)) for name, text in texts.items() if isinstance(text, str | int | float)}
    return {name: value for name, value in numbers.items() if value is not None}


def _read_csv(file: Path, source: str, wanted: str) -> list[Series]:
    def is_header(cells: list[str]) -> bool:
        named = [cell for cell in cells if cell]
        exact = any(words(cell) == words(wanted) for cell in named)
        return (exact or len(named) > 1) and not any(number(cell, mark) is not None for cell in named for mark in ".,")

    table = (
        read_table(file, lambda cells: is_header(cells) and bool(matching(wanted, cells)))
        or read_table(file, is_header)
        or read_table(file, lambda cells: bool(matching(wanted, cells)))
    )
    if table is None or len(table.header) > _MOST_COLUMNS:
        return []
    require_even_rows(table)
    records: list[dict[str, float]] = [{} for _ in table.rows]
    unreadable, percentages = [], set()
    labels = next((index for index, name in enumerate(table.header) if words(name) in _NAME_COLUMNS), None)
    for index, heading in enumerate(table.header):
        try:
            values = table.numbers(index)
        except SamerunError as error:
            unreadable.append(Series(heading, source, problem=str(error)))
            continue
        for record, row, value in zip(records, table.rows, values, strict=True):
            # A long table names the metric in one column, and holds its value in another.
            name = row.cell(labels) if labels is not None and words(heading) == ("value",) else heading
            if value is not None:
                record[name] = value
            elif row.cell(index) and matching(wanted, [name]):
                problem = f"{file}, line {row.line}: {row.cell(index)!r} under `{heading}` is not a number."
                unreadable.append(Series(name, source, problem=problem))
            if "%" in heading or row.cell(index).endswith("%"):
                percentages.add(name)
    positions = [heading for heading in table.header if position_kind(heading)]
    if any(name in record for record in records for name in positions):
        # A row of totals or means under the log has no step or epoch.
        records = [
            record
            for record, row in zip(records, table.rows, strict=True)
            if not is_summary(row.cells) or any(name in record for name in positions)
        ]
    found = collect(records, source)
    for series in found:
        series.percent = series.name in percentages
    return [*unreadable[:_MOST_COLUMNS], *found]


def is_summary(cells: list[str]) -> bool:
    """Whether a row is a spreadsheet's total or mean of the rows above it."""
    labels = {"total", "totals", "sum", "subtotal", "mean", "average", "avg", "median", "std", "stdev", "sd"}
    return any(words(cell) and set(words(cell)) <= labels | {"grand"} for cell in cells)


def require_even_rows(table: Table) -> None:
    for row in table.rows:
        if len(row.cells) > len(table.header):
            hint = " A decimal comma needs quotes, or semicolons between the columns." * (table.delimiter == ",")
            raise SamerunError(
                f"{table.file}, line {row.line}: {len(row.cells)} values under {len(table.header)} headings.{hint}"
            )
