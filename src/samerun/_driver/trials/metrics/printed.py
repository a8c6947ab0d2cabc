"""Metrics in a run's printed output.

A log may have millions of lines, so it is read in blocks, and only around the name that is wanted.
"""

import bisect
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TextIO

from samerun._driver.trials.metrics import statements
from samerun._driver.trials.metrics.series import Point, Position, Series
from samerun._driver.trials.metrics.statements import NAMES_BACKWARDS, DecimalComma, EitherMark, Unclear, own_name
from samerun._driver.trials.names import SPLITS, ends_with, position_kind, words

PRINTED, PROGRESS_BAR = "the printed output", "a progress bar"

_BLOCK = 1 << 19
# All names are read in this much of a log's start and end: for a message that lists them, and for the last losses.
_EXCERPT = 20_000
_MOST_NAMES = 100
_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_BAR_END = re.compile(r"(?:it/s|s/it)[^\[\]]{0,500}\]")
_SPLIT_REACH = 200
# One pattern for each stem, since a search for a literal is many times faster than one for alternatives.
_SPLIT_WORDS = [
    re.compile(rf"{stem}(?<!\w{stem})(?:{'|'.join(s[len(stem) :] for s in SPLITS if s.startswith(stem))})\b(?![-/.]\w)")
    for stem in ("train", "val", "dev", "eval", "test")
]
_SPLIT_AFTERWARDS = re.compile(r"""[ ]?[(\[]|[ ]on[ ](?:the[ ])?|.*\b(?:split|phase|stage|mode|set)["']?[:=] ?["']?""")
_POSITION_STEMS = ("step", "iter", "it", "update", "epoch", "samples", "examples")
_POSITION_TRIES, _POSITION_REACH = 8, 5000
_POSITION = re.compile(r"""([a-z]+(?:[ _](?:seen|processed))?)["']?[ \t:=|│]{1,40}["'\[]?(\d+(?:,\d{3})*(?:\.\d+)?)""")
_COUNTED = re.compile(r"\b(?:at|after) (\d+(?:,\d{3})*(?:\.\d+)?) \Z")
_TOKEN_START = re.compile(r"[\w/]*\Z")


def blocks(stream: TextIO) -> Iterator[str]:
    """Whole lines as a terminal would show them, unless a line is itself as long as a block."""
    rest = ""
    while text := stream.read(_BLOCK):
        cut = text.rfind("\n") + 1 or (text.rfind(", ") + 1 or text.rfind(" ") + 1 or _BLOCK) * (len(text) == _BLOCK)
        if cut:
            yield _plain(rest + text[:cut])
        rest = text[cut:] if cut else rest + text
    yield _plain(rest)


def read_printed(texts: Iterable[str], wanted: str, source: str = PRINTED) -> tuple[list[Series], list[Series]]:
    """The series in ordinary lines, and those in progress bars. Only those that end with `wanted` are whole."""
    lines, bars = _Log(wanted, source), _Log(wanted, PROGRESS_BAR if source == PRINTED else source)
    for text in texts:
        for log, part in zip((lines, bars), _without_and_with_bars(text), strict=True):
            log.read(part)
    return lines.series(), bars.series()


def read_pattern(texts: Iterable[str], pattern: re.Pattern[str], name: str, source: str = PRINTED) -> list[Series]:
    """The numbers that `pattern` captures: in a group named `value`, or else in its first unnamed group."""
    positions = {kind: index for kind, index in pattern.groupindex.items() if kind in Point._fields[1:]}
    others = [index for index in range(1, pattern.groups + 1) if index not in positions.values()]
    group = pattern.groupindex.get("value", others[0] if others else 0)
    series = Series(name, source)
    for matches in _matches(texts, pattern):
        values, read = [], []
        for match in matches:
            if match[group] is None:
                continue
            try:
                values.append(float(match[group].strip().removesuffix("%")))
                read.append({kind: float(match[index]) for kind, index in positions.items() if match[index]})
            except ValueError:
                del values[len(read) :]
                series.problem = f"--metric-regex captured something that is not a number, in {match[0][:80]!r}."
            series.percent |= "%" in match[group]
        series.extend(values, read.__getitem__)
    # A pattern for a column also catches that column's heading.
    if series.values:
        series.problem = None
    return [series] if series.values or series.problem else []


def _matches(texts: Iterable[str], pattern: re.Pattern[str]) -> Iterator[list[re.Match[str]]]:
    """A pattern may span lines, so one that starts in a block is looked for with the next block in view."""
    text, start = "", 0
    for following in texts:
        found = []
        for match in pattern.finditer(text + following, start):
            if match.start() >= len(text):
                break
            found.append(match)
        yield found
        text, start = following, max(0, found[-1].end() - len(text)) if found else max(0, start - len(text))
    yield list(pattern.finditer(text, start))


def _plain(text: str) -> str:
    # The dotted I is the one letter whose lower case is longer.
    return _ESCAPE.sub("", text).replace("\N{MINUS SIGN}", "-").replace("İ", "I").replace("\N{NO-BREAK SPACE}", " ")


def _without_and_with_bars(text: str) -> tuple[str, str]:
    if "%|" not in text and "it/s" not in text and "s/it" not in text:
        return text, ""
    lines, bars = [], []
    for line in text.split("\n"):
        if "%|" not in line and "it/s" not in line and "s/it" not in line:
            lines.append(line)
        elif line[-1] == "]" or not (end := _BAR_END.search(line)):
            bars.append(line)
        else:
            # A bar leaves its line open, so what is printed next follows it.
            bars.append(line[: end.end()])
            lines.append(line[end.end() :])
    return "\n".join([*lines, ""]), "\n".join([*bars, ""]) if bars else ""


@dataclass
class _Found:
    """A series, with what the current block adds to it and where."""

    series: Series
    values: list[float] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    # The indices of values such as 1,234.
    either_mark: list[int] = field(default_factory=list)
    has_decimal_comma: bool = False

    @property
    def count(self) -> int:
        return len(self.series.values) + len(self.values)

    def add(self, value: float, offset: int) -> None:
        if isinstance(value, EitherMark):
            self.either_mark.append(self.count)
        self.has_decimal_comma |= isinstance(value, DecimalComma)
        self.values.append(value)
        self.offsets.append(offset)
        self.series.problem_is_past = True


_Find = Callable[[str], _Found | None]


class _Log:
    def __init__(self, wanted: str | None, source: str) -> None:
        self._wanted, self._source = wanted, source
        self._pattern = statements.statement_pattern(wanted)
        self._found: dict[tuple[str, ...], _Found] = {}
        self._position: Position = {}
        self._head = self._tail = ""

    def read(self, text: str) -> None:
        if not text:
            return
        if len(self._head) < _EXCERPT:
            self._head += text[:_EXCERPT]
        self._tail = (self._tail + text[-_EXCERPT:])[-_EXCERPT:]
        lowered = text.lower()
        self._read_statements(text, lowered)
        for found in self._found.values():
            if found.values and self._wanted is not None:
                found.series.extend(found.values, _positions(lowered, found.offsets, self._position))
            else:
                found.series.values.extend(found.values)
            found.values, found.offsets = [], []
        self._position = _positions(lowered, [len(text)], self._position)(0)

    def series(self) -> list[Series]:
        excerpt = _Log(None, self._source)
        excerpt.read(self._head[: self._head.rfind("\n") + 1] + self._tail)
        for found in self._found.values():
            if found.either_mark:
                _settle_marks(found, excerpt._found.values())
        others = [found for found in excerpt._found.values() if not self._is_wanted(found.series.name)]
        whole = [found.series for found in (*self._found.values(), *others)]
        return [series for series in whole if series.values or series.problem]

    def _is_wanted(self, name: str) -> bool:
        return self._wanted is None or ends_with(name, self._wanted)

    def _find(self, name: str) -> _Found | None:
        key = words(name)
        if key not in self._found and self._is_wanted(name):
            is_exact = self._wanted is None or key == words(self._wanted)
            if is_exact or len(self._found) < _MOST_NAMES:
                self._found[key] = _Found(Series(name, self._source))
        return self._found.get(key)

    def _read_statements(self, text: str, lowered: str) -> None:
        """This loop runs for each value, and takes most of the time."""
        backwards, size, splits = lowered[::-1], len(text), _Splits(lowered)
        find = functools.cache(self._find)
        known = functools.cache(lambda names, split: find(own_name(names, split)))
        for statement in self._pattern.finditer(lowered):
            plain = statement["plain"]
            end = statement.end("end" if plain else "named")
            if not (before := NAMES_BACKWARDS.match(backwards, size - end)):
                continue
            names = text[size - before.end() : end]
            split = splits.of(end, statement.end()) if splits.starts else ""
            try:
                if not plain:
                    self._read_in_full(statement, names, split, find)
                elif "/" in plain:
                    self._read_pairs(plain.split("/"), names, split, end, find)
                elif found := known(names, split):
                    found.values.append(float(plain))
                    found.offsets.append(end)
                    found.series.problem_is_past = True
            except Unclear as reason:
                self._doubt(names, split, text[size - before.end() : statement.end() + 40], str(reason))

    def _read_pairs(self, numbers: list[str], names: str, split: str, offset: int, find: _Find) -> None:
        if not (paired := statements.paired_names(names, split, len(numbers))):
            raise Unclear(statements.FRACTION_OR_SEVERAL)
        for found, number in zip(map(find, paired), numbers, strict=True):
            if found:
                found.add(float(number), offset)

    def _read_in_full(self, statement: re.Match[str], names: str, split: str, find: _Find) -> None:
        unit = statement["unit"]
        for name, value in statements.readings(statement, names, unit if unit in SPLITS else split, self._wanted):
            # `None` before any value is rather a setting that is not in use.
            if (found := find(name)) and (statement["number"] or found.count):
                found.add(value, statement.start())
                found.series.percent |= unit == "%" or statements.is_percent(statement, value)

    def _doubt(self, names: str, split: str, written: str, reason: str) -> None:
        shown = written.partition("\n")[0].lstrip(" ,/|&")[:120].strip()
        for found in filter(None, map(self._find, statements.candidate_names(names, split))):
            found.series.problem_is_past = False
            found.series.problem = f"in {self._source}, {shown!r} {reason}. Pick the number with --metric-regex."


def _settle_marks(found: _Found, others: Iterable[_Found]) -> None:
    """1,234 is read as the series' other values are written, or else as the log's."""
    series = found.series
    for witnesses in ([found], list(others)):
        if any(witness.has_decimal_comma for witness in witnesses):
            series.rescale(found.either_mark, 1000)
            return
        values = (value for witness in witnesses for value in witness.series.values)
        if any(value % 1 > 0 for value in values) or len(found.either_mark) < len(series.values):
            return
    series.problem_is_past = False
    series.problem = (
        f"in {series.source}, `{series.name}` is {series.values[-1]:,.0f}, which could have a decimal mark or a "
        "thousands separator. Print it with no thousands separators, or with another number of decimals than three."
    )


class _Splits:
    """Where a block has words such as `train` and `val`."""

    def __init__(self, lowered: str) -> None:
        self._text = lowered
        self._words = {match.start(): match[0] for pattern in _SPLIT_WORDS for match in pattern.finditer(lowered)}
        self.starts = sorted(self._words)

    def of(self, start: int, end: int) -> str:
        """The split before a statement on its line, or one after it as in `(val)` and `split=val`."""
        index = bisect.bisect(self.starts, start)
        if index and start - (at := self.starts[index - 1]) < _SPLIT_REACH and self._text.find("\n", at, start) < 0:
            return self._words[at]
        if index < len(self.starts) and (at := self.starts[index]) - end < _SPLIT_REACH:
            return self._words[at] if _SPLIT_AFTERWARDS.fullmatch(self._text, end, at) else ""
        return ""


def _positions(lowered: str, offsets: list[int], before: Position) -> Callable[[int], Position]:
    """A step, epoch or count of samples holds for its whole line, and until the next is printed."""
    position, searched = dict(before), 0

    def at(index: int) -> Position:
        nonlocal searched
        ahead = lowered[offsets[index] : offsets[index] + _POSITION_REACH].partition("\n")[0]
        end = offsets[index] + len(ahead) * (len(ahead) < _POSITION_REACH)
        latest = [found for stem in _POSITION_STEMS if (found := _last_position(lowered, stem, searched, end))]
        position.update((kind, value) for _, kind, value in sorted(latest))
        searched = end
        return position

    return at


def _last_position(lowered: str, stem: str, start: int, end: int) -> tuple[int, str, float] | None:
    for _ in range(_POSITION_TRIES):
        if (end := lowered.rfind(stem, start, end)) < 0:
            break
        if match := _POSITION.match(lowered, end):
            before = lowered[max(0, end - 30) : end]
            prefix, counted = _TOKEN_START.search(before), _COUNTED.search(before)
            if prefix and (kind := position_kind(prefix[0] + match[1])):
                return end, kind, float((counted[1] if counted else match[2]).replace(",", ""))
    return None
