"""Metrics in the files that a run wrote: JSON, JSON Lines, CSV and TensorBoard events."""

import collections
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from samerun._core.errors import SamerunError
from samerun._driver.trials.documents import JSON_SUFFIXES, cut_off, documents, frame_rows
from samerun._driver.trials.metrics.events import read_event_files
from samerun._driver.trials.metrics.printed import blocks, read_printed
from samerun._driver.trials.metrics.records import Cell, Unreadable, collect, names_metrics
from samerun._driver.trials.metrics.series import Series
from samerun._driver.trials.metrics.sheets import read_sheet
from samerun._driver.trials.names import position_kind, words
from samerun._driver.trials.numerals import number
from samerun._driver.trials.tables import MEGABYTE, read_text, require_at_most

LARGEST_LOG = 2000 * MEGABYTE

_LARGEST_FILE, _LARGEST_DOCUMENT = 250 * MEGABYTE, 50 * MEGABYTE
_LARGE, _GLANCE = 2 * MEGABYTE, MEGABYTE
_MOST_LINES = 3_000_000
_ADVICE = "Log less often, or write the final metrics to a file of their own."
_TABLES = (".csv", ".tsv")
# Far above any log's size, and below that of a tokenizer or a file of predictions.
_MOST_NAMES = 5000


def is_events(file: Path) -> bool:
    return "tfevents" in file.name


def may_hold(file: Path, wanted: str) -> bool:
    """A large file is more likely to hold data or predictions, unless its start or end names the metric."""
    if is_events(file) or file.suffix.lower() not in (*JSON_SUFFIXES, *_TABLES):
        return is_events(file)
    if (size := file.stat().st_size) < _LARGE:
        return True
    with file.open("rb") as stream:
        start = stream.read(_GLANCE)
        stream.seek(size - _GLANCE)
        return words(wanted)[-1].encode() in (start + stream.read(_GLANCE)).lower()


def read_files(files: Sequence[Path], source: str, wanted: str) -> list[Series]:
    """The series in one log: one file, or all event files of a folder. An unknown kind is read as printed text."""
    file, suffix = files[0], files[0].suffix.lower()
    if is_events(file):
        for part in files:
            require_at_most(part, LARGEST_LOG, _ADVICE)
        return collect(read_event_files(files, wanted), source, wanted)
    if suffix not in (*JSON_SUFFIXES, *_TABLES):
        lines, bars = read_printed(text_blocks(file), wanted, source)
        return lines + [series for series in bars if words(series.name) not in {words(line.name) for line in lines}]
    text = read_text(file, _LARGEST_DOCUMENT if suffix == ".json" else _LARGEST_FILE, _ADVICE)
    if max(text.count("\n"), text.count("\r")) > _MOST_LINES:
        raise SamerunError(f"{file} has more than {_MOST_LINES:,} lines, which is the limit. {_ADVICE}")
    notes: list[str] = []
    if suffix in _TABLES:
        found, cut_line = read_sheet(file, text, source, wanted)
        notes += [cut_off(cut_line)] if cut_line else []
    else:
        lists: collections.Counter[str] = collections.Counter()
        records = (record for document in documents(file, text, notes) for record in _records(document, "", lists))
        try:
            found = collect(records, source, wanted)
        except RecursionError:
            raise SamerunError(f"{file} is nested too deeply.") from None
    for series in found:
        series.note = " ".join(f"{source}: {note}" for note in notes)
    return found


def text_blocks(file: Path) -> Iterator[str]:
    content = read_text(file, _LARGEST_FILE, _ADVICE).encode(errors="replace")
    return blocks(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8"))


def _records(node: Any, prefix: str, lists: collections.Counter[str]) -> Iterator[dict[str, Cell]]:
    """A list of numbers is a history, unless `lists` shows that there is one in each record."""
    node = frame_rows(node) or node
    if isinstance(node, list):
        for item in node:
            if isinstance(item, dict):
                yield from _records(item, prefix, lists)
    elif isinstance(node, dict) and isinstance(node.get("log_history"), list):
        # Trainer's state file. Its other keys are settings.
        yield from _records(node["log_history"], "", lists)
    elif isinstance(node, dict) and len(node) <= _MOST_NAMES:
        leaves = dict(_leaves(node, prefix))
        columns = {name: value for name, value in leaves.items() if isinstance(value, list)}
        record = _cells(leaves)
        for name, column in list(columns.items()):
            yield from _records(column, "" if len(columns) == 1 else f"{name}.", lists)
            lists[name] += len(column) > 1 and isinstance(column[-1], int | float)
            if lists[name] > 1:
                record[name] = Unreadable(f"`{name}` has a list of numbers in each record, and not one value.")
        for row in itertools.zip_longest(*columns.values(), fillvalue=()):
            yield _cells(dict(zip(columns, row, strict=True)))
        yield record


def _leaves(node: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if not isinstance(value, dict):
            yield key if not prefix or position_kind(key) else prefix + key, value
        elif len(value) <= _MOST_NAMES:
            yield from _leaves(value, f"{prefix}{key}.")


def _cells(record: dict[str, Any]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for name, value in record.items():
        if isinstance(value, float):
            cells[name] = value
        elif value is None:
            # Several encoders write NaN as null. Leaving it out would pass an earlier value off as the last.
            cells[name] = math.nan
        elif isinstance(value, str | int):
            read = number(str(value))
            cells[name] = str(value) if read is None else read
    if "value" in cells and (column := next(filter(names_metrics, cells), None)) and isinstance(cells[column], str):
        name = str(cells.pop(column))
        cells[name] = cells.pop("value")
    return cells
