"""Which of a run's series is the metric, and which one number stands for it."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from samerun._core.errors import SamerunError
from samerun._driver.trials.metrics.files import LARGEST_LOG, is_events, may_hold, read_files, text_blocks
from samerun._driver.trials.metrics.printed import PRINTED, blocks, read_pattern, read_printed
from samerun._driver.trials.metrics.series import Series
from samerun._driver.trials.names import HIGHER_IS_BETTER, LOWER_IS_BETTER, listed, matching, position_kind, words
from samerun._driver.trials.tables import is_mac_sidecar, require_at_most

Take = Literal["last", "best", "max", "min", "mean"]

_TRAINER_STATE = "trainer_state.json"
# Trainer prints four significant digits, or four decimals, of the numbers in these.
_TRAINER_FILES = (_TRAINER_STATE, "all_results.json")
_TRAINER_ROUNDING = {"rel_tol": 5.01e-4, "abs_tol": 5.01e-5}


class MetricMissing(SamerunError):
    """A run did not report the metric. The message lists what it did report."""


@dataclass(frozen=True)
class Metric:
    """`regex` finds it in unlabelled text. `file` is a path or a glob, and nothing else is then read."""

    name: str
    take: Take = "last"
    regex: str | None = None
    file: str | None = None

    def __post_init__(self) -> None:
        if not words(self.name):
            raise SamerunError(f"--metric needs a name such as `accuracy`, not {self.name!r}.")
        if self.take == "best" and self.higher_is_better is None:
            raise SamerunError(f"the name {self.name!r} does not say which way is best. Use --take max or --take min.")
        try:
            re.compile(self.regex or "")
        except re.error as error:
            raise SamerunError(f"--metric-regex is not a valid pattern: {error}.") from None

    @property
    def higher_is_better(self) -> bool | None:
        if self.take in ("max", "min"):
            return self.take == "max"
        higher, lower = (not known.isdisjoint(words(self.name)) for known in (HIGHER_IS_BETTER, LOWER_IS_BETTER))
        return higher if higher != lower else None

    def value(self, series: Series) -> float:
        """NaN if the run ended on NaN or infinity, however well it did before."""
        if not math.isfinite(series.values[-1]):
            return math.nan
        if self.take == "last":
            return series.values[-1]
        values = filter(math.isfinite, series.values)
        return statistics.fmean(values) if self.take == "mean" else (max if self.higher_is_better else min)(values)

    def find(self, logs: Sequence[Path], files: Mapping[str, Path]) -> tuple[Series, list[Series]]:
        """The metric and the series beside it, given each rank's output and the written files by name.

        What a script prints is what its author watches, so that comes before files, and files before progress
        bars, which round and repeat. A name that matches in full comes before all that only end with it.
        """
        files = {name: path for name, path in files.items() if not is_mac_sidecar(path)}
        seen: list[list[Series]] = []
        problems: list[str] = []
        for group in self._groups(logs, files, problems):
            seen.append(group)
            if any(words(series.name) == words(self.name) for series in group):
                return self._unrounded(self._only(group), files), group
        for group in seen:
            if matching(self.name, (series.name for series in group)):
                return self._unrounded(self._only(group), files), group
        names = list(dict.fromkeys(s.name for group in seen for s in group if not position_kind(s.name)))
        if self.file and problems:
            raise MetricMissing(problems[0])
        raise MetricMissing(" ".join([self._absence(names, bool(files)), *problems[:3]]))

    def _groups(self, logs: Sequence[Path], files: Mapping[str, Path], problems: list[str]) -> Iterator[list[Series]]:
        if self.regex is not None:
            pattern = re.compile(self.regex, re.MULTILINE)
            if self.file:
                yield [s for n, path in files.items() for s in read_pattern(text_blocks(path), pattern, self.name, n)]
            else:
                yield from (read_pattern(_printed(log), pattern, self.name) for log in logs)
            return
        bars = []
        for log in () if self.file else logs:
            in_lines, in_bars = read_printed(_printed(log), self.name)
            bars.append(in_bars)
            yield in_lines
        yield self._written(files, problems)
        yield from bars

    def _written(self, files: Mapping[str, Path], problems: list[str]) -> list[Series]:
        logs: dict[str, dict[str, Path]] = {}
        for name, path in sorted(files.items()):
            if self.file or may_hold(path, self.name):
                logs.setdefault(str(Path(name).parent) if is_events(path) else name, {})[name] = path
        written: dict[tuple[str, str], Series] = {}
        for parts in logs.values():
            source = next(iter(parts))
            try:
                for series in read_files(list(parts.values()), source, self.name):
                    # Each of Trainer's checkpoints has a copy of the history so far.
                    key = (_TRAINER_STATE if Path(source).name == _TRAINER_STATE else source, series.name)
                    written[key] = max(series, written.get(key, series), key=lambda copy: len(copy.values))
            except SamerunError as error:
                problems.append(str(error))
        return list(written.values())

    def _only(self, group: list[Series]) -> Series:
        names = matching(self.name, (series.name for series in group))
        if len({words(name) for name in names}) > 1:
            raise SamerunError(f"`{self.name}` could be any of {listed(names)}. Give --metric one of those names.")
        found = [series for series in group if series.name in names]
        for series in found:
            if series.problem and not (series.problem_is_past and self.take == "last"):
                raise SamerunError(series.problem)
        longest = max(found, key=lambda series: len(series.values))
        # Events hold float32, so two loggers agree only that far.
        ends = [series.values[-1] for series in found]
        if not all(math.isclose(end, ends[0], rel_tol=1e-6) for end in ends) and not all(map(math.isnan, ends)):
            sources = listed([series.source for series in found], 5)
            raise SamerunError(f"`{self.name}` has different values in {sources}. Choose one with --metric-file.")
        return longest

    def _unrounded(self, series: Series, files: Mapping[str, Path]) -> Series:
        """Trainer's own record of what it printed. One that ends with an earlier checkpoint does not agree."""
        if series.source != PRINTED or self.regex is not None:
            return series
        kept = self._written({name: path for name, path in files.items() if path.name in _TRAINER_FILES}, [])
        same = [other for other in kept if words(other.name) == words(series.name) and not other.problem]
        agreeing = [other for other in same if math.isclose(self.value(other), self.value(series), **_TRAINER_ROUNDING)]
        return max(agreeing, key=lambda other: len(other.values), default=series)

    def _absence(self, names: list[str], has_files: bool) -> str:
        if self.file and not has_files:
            return f"no file that the run wrote matches --metric-file {self.file}."
        if self.regex is not None:
            return f"--metric-regex matched nothing in {self.file or PRINTED}."
        advice = "Use --metric-regex for a number with no label, or --metric-file for a file that was not found."
        appeared = f"These did: {listed(names, 40)}." if names else "Nor did any other named number."
        return f"`{self.name}` never appeared. {appeared} {advice}"


def _printed(log: Path) -> Iterator[str]:
    require_at_most(log, LARGEST_LOG, "Print less, or name a file that holds the metric with --metric-file.")
    with log.open(encoding="utf-8", errors="replace") as stream:
        yield from blocks(stream)
