"""Metrics in a run's printed output."""

import re
from collections.abc import Iterator

from samerun.trials.metrics.series import Point, Series, collect, position_kind, words

PRINTED, PROGRESS_BAR = "the printed output", "a progress bar"

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BAR = re.compile(r"\d%\||it/s\b|s/it\b")
_NUMBER = r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf(?:inity)?)\b"
_WORD = r"[^\W\d][\w@]{0,60}(?:[-/.][\w@]{1,60}){0,6}"
_PAIR = re.compile(
    rf"""(?<![\w@/.-])(?P<name>{_WORD}(?:[ ](?!(?:nan|inf)\b){_WORD}){{0,3}}?)
    (?P<unit>[ ]?\((?:%|[a-z][\w -]{{0,15}})\))?
    (?:(?P<quote>["'])\s*:\s*|\s*(?:[:=|│┃]|->)\s*|[ \t]+)
    (?:tensor\(|array\(|np\.\w+\(|["'\[])*
    (?=(?P<value>{_NUMBER}))(?P=value)  # The whole number or none of it.
    (?:\s?/\s?(?P<whole>\d+)(?![\w.]))?
    (?P<percent>[ ]?%)?
    (?![\w]|[-:.]\d)""",
    re.VERBOSE | re.IGNORECASE,
)
_SPLIT = re.compile(r"\b(train|training|val|valid|validation|dev|eval|evaluation|test|testing)\b(?![-/.])", re.I)
_LINKING_WORDS = re.compile(r" (?:is|was|of|at)$")


def read_printed(text: str) -> list[Series]:
    """Every `name: number` in `text`, in its usual spellings. Progress bars make series of their own."""
    records: dict[str, list[dict[str, float]]] = {PRINTED: [], PROGRESS_BAR: []}
    percentages: set[tuple[str, ...]] = set()
    for line in _ESCAPE.sub("", text).replace("\N{MINUS SIGN}", "-").splitlines():
        record = {}
        for name, value, percent in _pairs(line):
            record[name] = value
            if percent:
                percentages.add(words(name))
        if record:
            records[PROGRESS_BAR if _BAR.search(line) else PRINTED].append(record)
    found = [series for source, logged in records.items() for series in collect(logged, source)]
    for series in found:
        series.percent = words(series.name) in percentages
    return found


def read_pattern(text: str, pattern: re.Pattern[str], name: str) -> list[Series]:
    """The numbers that `pattern` captures: in a group named `value`, or else in its first unnamed group."""
    positions = {kind: index for kind, index in pattern.groupindex.items() if kind in Point._fields[1:]}
    others = [index for index in range(1, pattern.groups + 1) if index not in positions.values()]
    group = pattern.groupindex.get("value", others[0] if others else 0)
    series = Series(name, PRINTED)
    for match in pattern.finditer(_ESCAPE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")):
        if match[group] is None:
            continue
        try:
            position = {kind: float(match[index]) for kind, index in positions.items() if match[index]}
            series.points.append(Point(float(match[group].strip().removesuffix("%")), **position))
        except ValueError:
            series.problem = f"--metric-regex captured something that is not a number, in {match[0][:80]!r}."
        series.percent |= match[group].strip().endswith("%")
    # A pattern for a column also catches that column's heading.
    if series.points:
        series.problem = None
    return [series] if series.points or series.problem else []


def _pairs(line: str) -> Iterator[tuple[str, float, bool]]:
    for match in _PAIR.finditer(line):
        name, value = _LINKING_WORDS.sub("", match["name"]), float(match["value"].replace(",", ""))
        if position_kind(last := name.rpartition(" ")[2]) and not position_kind(name):
            name = last
        if not position_kind(name):
            # "9876/10000" is a share, where "epoch 3/10" is the third epoch.
            value /= float(match["whole"] or 0) or 1
            # In "train loss 0.3 acc 0.9 | val loss 0.4 acc 0.8", each `acc` belongs to the split before it.
            splits = _SPLIT.findall(line, max(0, match.start() - 200), match.start())
            if splits and not match["quote"] and not _SPLIT.search(" ".join(words(name))):
                name = f"{splits[-1]} {name}"
        yield name, value, bool(match["percent"]) or "%" in (match["unit"] or "")
