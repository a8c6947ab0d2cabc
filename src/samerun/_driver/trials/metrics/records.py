"""From the rows of a log file to series: which rows belong together, and what an empty cell means."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from samerun._driver.trials.metrics.series import Point, Series
from samerun._driver.trials.names import SPLITS, ends_with, position_kind, words

_NAME_COLUMNS = {("metric",), ("name",), ("tag",), ("key",)}
# These tell rows apart even where they hold numbers.
_GROUP_COLUMNS = {"split", "phase", "stage", "mode", "set", "subset", "dataset", "task", "fold", "class", "rank"}
_CLOCK_WORDS = {"time", "timestamp", "runtime", "walltime", "elapsed", "date", "datetime", "seconds", "created"}
_NO_VALUE = {(), ("na",), ("n", "a"), ("none",), ("null",)}
_DIGITS = re.compile(r"\d+")
_MOST_NAMES = 5000
_KINDS = Point._fields[1:]

Labels = tuple[tuple[str, str], ...]


class Blank(NamedTuple):
    """An empty cell, in a row that has numbers under `filled`."""

    filled: frozenset[str]


class Unreadable(NamedTuple):
    problem: str


Cell = float | str | Blank | Unreadable


class _Entry(NamedTuple):
    cell: Cell
    position: tuple[float | None, ...]
    labels: Labels


def is_clock(name: str) -> bool:
    return not _CLOCK_WORDS.isdisjoint(words(name))


def is_group(name: str) -> bool:
    return not _GROUP_COLUMNS.isdisjoint(words(name)[-1:])


def names_metrics(name: str) -> bool:
    """A long table names the metric in one column, and holds its value in another."""
    return words(name) in _NAME_COLUMNS


def collect(
    records: Iterable[Mapping[str, Cell]], source: str, wanted: str, beside: Mapping[str, set[str]] | None = None
) -> list[Series]:
    """The series that end with `wanted`, and the last value of each other.

    A step, epoch or count of samples holds until the next is logged. `beside` has, for a column with empty cells,
    the columns that are filled together with it.
    """
    entries: dict[str, list[_Entry]] = collections.defaultdict(list)
    others: dict[str, float] = {}
    position: list[float | None] = [None] * len(_KINDS)
    known_labels: dict[Labels, Labels] = {}

    @functools.lru_cache(maxsize=_MOST_NAMES)
    def role(name: str) -> tuple[str | None, bool, bool, bool]:
        # `val acc` may be the column `acc` in the rows whose split is `val`.
        is_wanted = bool(words(name)) and (ends_with(name, wanted) or ends_with(wanted, name))
        return position_kind(name), is_wanted, is_group(name), not is_clock(name)

    for record in records:
        found, labels = [], []
        for name, cell in record.items():
            kind, is_wanted, groups, may_label = role(name)
            if is_wanted:
                found.append((name, cell))
            if isinstance(cell, float):
                if kind:
                    position[_KINDS.index(kind)] = cell
                elif groups and not is_wanted:
                    labels.append((name, f"{name} {cell:g}"))
                elif not is_wanted and (name in others or len(others) < _MOST_NAMES):
                    others[name] = cell
            elif isinstance(cell, str) and may_label and not is_wanted:
                labels.append((name, cell))
        for name, cell in found:
            entries[name].append(_Entry(cell, tuple(position), known_labels.setdefault(tuple(labels), tuple(labels))))
    spelled: dict[tuple[str, ...], str] = {}
    for name in list(entries):
        if (first := spelled.setdefault(words(name), name)) != name:
            entries[first] += entries.pop(name)
    whole = [
        _series(" ".join([*label, name]), source, group, (beside or {}).get(name, set()))
        for name, column in entries.items()
        for label, group in _groups(column, wanted).items()
    ]
    for name, value in others.items():
        whole.append(Series(name, source))
        whole[-1].values.append(value)
    return [series for series in whole if series.values or series.problem]


def _groups(entries: list[_Entry], wanted: str) -> dict[tuple[str, ...], list[_Entry]]:
    """Rows of training and of validation, or of two data sets, are not one curve."""
    columns = _label_texts(entries)
    telling = {name for name, texts in columns.items() if _names_splits(texts, wanted)}
    for group in _grouped(entries, telling).values() if columns else ():
        if any(first.position == second.position for first, second in itertools.pairwise(group)):
            telling |= {name for name, texts in _label_texts(group).items() if _tells_apart(name, texts)}
    return _grouped(entries, telling)


def _label_texts(entries: list[_Entry]) -> dict[str, set[str]]:
    columns = collections.defaultdict(set)
    for labels in {entry.labels for entry in entries}:
        for name, text in labels:
            columns[name].add(text)
    return columns


def _grouped(entries: list[_Entry], columns: set[str]) -> dict[tuple[str, ...], list[_Entry]]:
    if not columns:
        return {(): entries}
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[tuple(text for name, text in entry.labels if name in columns)].append(entry)
    return dict(itertools.islice(groups.items(), _MOST_NAMES))


def _names_splits(texts: set[str], wanted: str) -> bool:
    splits = {text.casefold() for text in texts}.intersection(SPLITS)
    return bool(splits) and (len(texts) > 1 or words(wanted)[0] in splits)


def _tells_apart(column: str, texts: set[str]) -> bool:
    """The name of a checkpoint changes from row to row too, but only in its digits."""
    return len(texts if is_group(column) else {_DIGITS.sub("", text) for text in texts}) > 1


def _series(name: str, source: str, entries: list[_Entry], beside: set[str]) -> Series:
    series = Series(name, source)
    values: list[float] = []
    positions = []
    for cell, position, _ in entries:
        if isinstance(cell, float) or (isinstance(cell, str) and values and words(cell) in _NO_VALUE):
            values.append(cell if isinstance(cell, float) else math.nan)
            positions.append(position)
            series.problem_is_past = True
        elif isinstance(cell, Unreadable):
            series.problem, series.problem_is_past = cell.problem, False
        elif isinstance(cell, str) and values:
            series.problem = f"in {source}, `{name}` goes on with {cell[:80]!r}, which is not a number."
            series.problem_is_past = False
    if values and isinstance(entries[-1].cell, Blank):
        # Lightning's rows each hold some of the columns. Only a row like the metric's own could have held it.
        alike = [e for e in entries if not isinstance(e.cell, Blank) or not e.cell.filled or e.cell.filled & beside]
        is_due = _is_due([entry.cell for entry in alike])
        if is_due:
            values.append(math.nan)
            positions.append(alike[-1].position)
        elif is_due is None:
            series.problem_is_past = False
            series.problem = (
                f"in {source}, `{name}` has one value and then empty cells, which could be NaN or rows with no "
                "evaluation. Write NaN as `nan`, or pick the value with --metric-file and --metric-regex."
            )
    series.extend(values, lambda index: dict(zip(_KINDS, positions[index], strict=True)))
    return series


def _is_due(cells: Sequence[Cell]) -> bool | None:
    """Whether the last empty cells stand for NaN, as pandas writes it, and not for rows between two evaluations."""
    filled = [index for index, cell in enumerate(cells) if not isinstance(cell, Blank)]
    since = len(cells) - 1 - filled[-1]
    if since == 0:
        return False
    gaps = [after - before - 1 for before, after in itertools.pairwise(filled)]
    if cells[-1] not in cells[: filled[-1]] or since > max(gaps or filled[:1]):
        return True
    return min(gaps) == 0 if gaps else None
