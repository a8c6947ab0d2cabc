"""Runs that were already made, from a table with the columns setup, seed and the metric."""

import collections
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun._core.errors import SamerunError
from samerun._driver.trials.documents import JSON_SUFFIXES, cut_off, documents, frame_rows
from samerun._driver.trials.names import SPLITS, listed, matching, words
from samerun._driver.trials.numerals import column_numbers, number
from samerun._driver.trials.outcome import Outcome, Pair, Status
from samerun._driver.trials.tables import MEGABYTE, Row, Table, find_table, is_summary, read_text

_LARGEST_TABLE, _MOST_ROWS = 50 * MEGABYTE, 100_000
_ADVICE = "Keep one row for each run, and only the columns setup, seed and the metric."
_REFERENCES = {"reference", "ref", "baseline", "base", "control", "before"}
_CANDIDATES = {"candidate", "cand", "treatment", "after"}
_NO_VALUE = {"", "na", "n a", "null", "none", "missing"}
_CRASHED = {"crashed", "crash", "failed", "fail", "error", "oom", "timeout", "killed"}


@dataclass(frozen=True)
class Results:
    metric: str
    names: tuple[str, str]
    pairs: list[Pair]
    notes: list[str]


def read_results(file: Path, metric: str | None, reference: str | None = None, candidate: str | None = None) -> Results:
    """`reference` and `candidate` are names in the setup column. `metric` may be left out if there is only one."""
    notes: list[str] = []
    table = _table(file, notes)
    setup, seed = _column(table, "setup"), _column(table, "seed")
    others = [name for index, name in enumerate(table.header) if words(name) and index not in (setup, seed)]
    if metric is None and len(others) != 1:
        raise SamerunError(f"{file}: say with --metric which column to judge. It has {listed(table.header)}.")
    given = list(itertools.islice((row for row in table.rows() if row.cells), _MOST_ROWS + 1))
    if len(given) > _MOST_ROWS:
        raise SamerunError(f"{file} has more than {_MOST_ROWS:,} rows, which is the limit. {_ADVICE}")
    name, column, given = _chosen(table, metric or others[0], given)
    rows = []
    counts = collections.Counter(_key(row.cell(setup)) for row in given)
    for row in given:
        # A setup may well be called `sum` or `mean`, but then it has more than one row.
        is_total = is_summary([row.cell(setup)]) and counts[_key(row.cell(setup))] == 1 and len(counts) > 2
        is_total |= is_summary([row.cell(seed)]) or (not row.cell(seed) and is_summary(row.cells))
        is_footnote = sum(map(bool, row.cells)) == 1 and not row.cell(column)
        if is_footnote or is_total:
            notes.append(f"Line {row.line} ({' '.join(filter(None, row.cells))}) is not a run, and was left out.")
        elif row.is_cut and len(row.cells) <= max(setup, seed, column):
            notes.append(cut_off(row.line))
        else:
            rows.append(row)
    runs = _runs(table, rows, setup, seed, column)
    spelled = {_key(row.cell(setup)): row.cell(setup) for row in reversed(rows)}
    first, second = _sides(file, {key: spelled[key] for key in runs}, reference, candidate, notes)
    pairs = _pair(runs[first], runs[second], notes)
    return Results(name, (spelled[first], spelled[second]), pairs, notes)


def _table(file: Path, notes: list[str]) -> Table:
    text = read_text(file, _LARGEST_TABLE, _ADVICE)
    if file.suffix.lower() in JSON_SUFFIXES or text[:100].lstrip().startswith(("{", "[{")):
        return _json_table(file, text, notes)
    table = find_table(file, text, lambda cells: {("setup",), ("seed",)} <= set(map(words, cells)))
    if table is None:
        first = text.lstrip()[:80].splitlines()
        start = f"It starts with {first[0]!r}." if first else "It is empty."
        raise SamerunError(f"{file} has no header row with the columns setup and seed. {start}")
    return table


def _json_table(file: Path, text: str, notes: list[str]) -> Table:
    every = (record for document in documents(file, text, notes) for record in _records(document))
    records = list(itertools.islice(every, _MOST_ROWS + 1))
    if not records or not all(isinstance(record, dict) for record in records):
        raise SamerunError(f"{file} must hold one object for each run, with the keys setup, seed and the metric.")
    # Keys may be spelled a little differently from one run to the next.
    header = {words(key): key for record in reversed(records) for key in reversed(record)}
    if len(header) * len(records) > _LARGEST_TABLE:
        raise SamerunError(f"{file} has {len(header):,} different keys. Give each run the same ones.")
    columns = list(reversed(header))

    def rows() -> Iterator[Row]:
        for line, record in enumerate(records, 1):
            cells = {words(key): cell for key, cell in record.items()}
            values = (cells.get(column, "") for column in columns)
            yield Row(line, [cell.strip() if isinstance(cell, str) else json.dumps(cell) for cell in values])

    return Table(file, ",", [header[column] for column in columns], rows)


def _records(document: Any) -> list[Any]:
    if isinstance(document, dict) and document and all(isinstance(column, list) for column in document.values()):
        columns = (dict(zip(document, row, strict=True)) for row in itertools.zip_longest(*document.values()))
        return frame_rows(document) or list(itertools.islice(columns, _MOST_ROWS + 1))
    return frame_rows(document) or (document if isinstance(document, list) else [document])


def _chosen(table: Table, metric: str, rows: list[Row]) -> tuple[str, int, list[Row]]:
    """The metric's name, column and rows. `val accuracy` may be the column `accuracy` in the rows that say `val`."""
    label, _, rest = " ".join(words(metric)).partition(" ")
    labelled = [row for row in rows if label in SPLITS and label in map(str.casefold, row.cells)]
    if labelled and rest and not matching(metric, table.header):
        column = _column(table, rest)
        return f"{label} {table.header[column]}", column, labelled
    column = _column(table, metric)
    return table.header[column], column, rows


def _column(table: Table, wanted: str) -> int:
    names = matching(wanted, table.header)
    indices = [index for index, name in enumerate(table.header) if name in names]
    if not indices:
        raise SamerunError(f"{table.file} has no column `{wanted}`. It has {listed(table.header)}.")
    if len(indices) > 1:
        found = listed([table.header[index] for index in indices])
        raise SamerunError(f"{table.file}: `{wanted}` could be any of the columns {found}. Name or keep just one.")
    return indices[0]


def _key(name: str) -> str:
    return " ".join(name.casefold().split())


def _runs(table: Table, rows: list[Row], setup: int, seed: int, column: int) -> dict[str, dict[int | str, Outcome]]:
    runs: dict[str, dict[int | str, Outcome]] = {}
    seen: dict[tuple[str, int | str], Row] = {}
    scales: dict[bool, Row] = {}
    heading = table.header[column]
    values = column_numbers(table, [row.line for row in rows], [row.cell(column) for row in rows])
    for row, value in zip(rows, values, strict=True):
        where, text = f"{table.file}, line {row.line}", row.cell(column)
        if not row.cell(setup) or not row.cell(seed):
            raise SamerunError(f"{where}: the {'seed' if row.cell(setup) else 'setup'} is blank. Fill it in.")
        name, label = _key(row.cell(setup)), _seed(row.cell(seed))
        if (earlier := seen.setdefault((name, label), row)) is not row:
            splits = [cell for cell in row.cells if cell.casefold() in SPLITS and cell not in earlier.cells]
            choice = f', or choose the split, as in --metric "{splits[0]} {heading}"' if splits else ""
            raise SamerunError(
                f"{where}: {row.cell(setup)!r} with seed {label} is also on line {earlier.line}. "
                f"Keep one row for each run{choice}."
            )
        status = _status(value, text, where)
        if status == "ok":
            scales.setdefault("%" in text + heading, row)
        if len(scales) == 2:
            other = scales["%" not in text]
            raise SamerunError(f"{where}: {text!r} and {other.cell(column)!r} on line {other.line} mix % with no %.")
        value, detail = (value, "") if status == "ok" else (None, f"line {row.line} has {text!r}")
        outcome = Outcome(label, status, value, detail, name=heading, percent="%" in text + heading)
        runs.setdefault(name, {})[label] = outcome
    return runs


def _seed(text: str) -> int | str:
    if text.isdecimal() and len(text) < 100:
        return int(text)
    # A seed is whole, so 1.234 and 1,234 can only be 1234.
    values = (number(text, mark) for mark in ".,")
    return next((int(value) for value in values if value is not None and value.is_integer()), _key(text))


def _status(value: float | None, text: str, where: str) -> Status:
    if value is not None:
        return "ok" if math.isfinite(value) else "nan"
    said = " ".join(words(text))
    if said in _NO_VALUE | _CRASHED:
        return "crashed" if said in _CRASHED else "no-metric"
    raise SamerunError(f"{where}: {text!r} is not a number. For a run with no result, write `nan` or `crashed`.")


def _sides(
    file: Path, setups: dict[str, str], reference: str | None, candidate: str | None, notes: list[str]
) -> tuple[str, str]:
    has = f"Its setups are {listed(list(setups.values()))}." if setups else "It has no rows."
    chosen = []
    for given, usual, other in ((reference, _REFERENCES, candidate), (candidate, _CANDIDATES, reference)):
        if given is not None and _key(given) not in setups:
            raise SamerunError(f"{file} has no setup {given!r}. {has}")
        # A third name may be a misspelling of one of the two, so it is never dropped on a guess.
        known = [key for key in setups if key in usual and key != _key(other or "") and len(setups) == 2]
        chosen.append(_key(given) if given is not None else known[0] if len(known) == 1 else None)
    rest = [key for key in setups if key not in chosen]
    if None in chosen and len(setups) != 2:
        raise SamerunError(f"{file}: two setups are needed. {has} Name two with --reference and --candidate.")
    first = chosen[0] or rest.pop(0)
    second = chosen[1] or rest.pop(0)
    if first == second:
        raise SamerunError("--reference and --candidate name the same setup.")
    if chosen == [None, None]:
        notes.append(f"`{setups[first]}` comes first, so it is taken as the reference. --reference chooses.")
    return first, second


def _pair(reference: dict[int | str, Outcome], candidate: dict[int | str, Outcome], notes: list[str]) -> list[Pair]:
    """Runs with no twin are paired in the order of their seeds, which cannot depend on how they scored."""

    def order(seed: int | str) -> tuple[bool, int | str]:
        return isinstance(seed, str), seed

    pairs = [(reference[seed], candidate[seed]) for seed in sorted(reference.keys() & candidate.keys(), key=order)]
    first = [reference[seed] for seed in sorted(reference.keys() - candidate.keys(), key=order)]
    second = [candidate[seed] for seed in sorted(candidate.keys() - reference.keys(), key=order)]
    if unmatched := list(zip(first, second, strict=False)):
        notes.append(f"{len(unmatched)} of the pairs have different seeds on the two sides, which widens the interval.")
    for side, left in (("reference", first[len(unmatched) :]), ("candidate", second[len(unmatched) :])):
        if left:
            seeds = ", ".join(str(run.seed) + ("" if run.status == "ok" else f" ({run.status})") for run in left)
            notes.append(f"These seeds of the {side} have no run to be paired with, and were left out: {seeds}.")
    return pairs + unmatched
