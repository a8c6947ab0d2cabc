"""Which of a run's series is the metric, and which one number stands for it."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from samerun.errors import SamerunError
from samerun.trials.metrics.files import is_events, may_hold_metrics, read_file
from samerun.trials.metrics.printed import PRINTED, read_pattern, read_printed
from samerun.trials.metrics.series import Series, listed, matching, position_kind, words
from samerun.trials.tables import read_text

Take = Literal["last", "best", "max", "min", "mean"]

_LOWER = "loss error err perplexity ppl wer cer mse rmse mae mape nll bpb bpc fid regret"
_HIGHER = (
    "accuracy acc f1 auc auroc ap map precision recall bleu rouge rougel reward return iou miou dice psnr ssim "
    "r2 mcc pearson spearman correlation ndcg mrr em"
)
_LARGEST_UNNAMED_FILE = 20_000_000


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
        higher, lower = (not set(known.split()).isdisjoint(words(self.name)) for known in (_HIGHER, _LOWER))
        return higher if higher != lower else None

    def value(self, series: Series) -> float:
        """NaN if the run ended on NaN or infinity, however well it did before."""
        if not math.isfinite(series.points[-1].value):
            return math.nan
        values = [point.value for point in series.points if math.isfinite(point.value)]
        if self.take in ("last", "mean"):
            return values[-1] if self.take == "last" else statistics.fmean(values)
        return max(values) if self.higher_is_better else min(values)

    def find(self, logs: Sequence[Path], files: Mapping[str, Path]) -> tuple[Series, list[Series]]:
        """The metric and the series beside it, given each rank's output and the written files by name.

        What a script prints is what its author watches, so that comes before files, and files before progress
        bars, which round and repeat. A name that matches in full comes before all that only end with it.
        """
        seen: list[list[Series]] = []
        problems: list[str] = []
        for group in self._groups(logs, files, problems):
            seen.append(group)
            if any(words(series.name) == words(self.name) for series in group):
                return self._only(group), group
        for group in seen:
            if matching(self.name, (series.name for series in group)):
                return self._only(group), group
        names = list(dict.fromkeys(s.name for group in seen for s in group if not position_kind(s.name)))
        if self.file and problems:
            raise MetricMissing(problems[0])
        raise MetricMissing(" ".join([self._absence(names, bool(files)), *problems[:3]]))

    def _groups(self, logs: Sequence[Path], files: Mapping[str, Path], problems: list[str]) -> Iterator[list[Series]]:
        if self.regex is not None:
            for path in files.values() if self.file else logs:
                yield read_pattern(read_text(path), re.compile(self.regex, re.MULTILINE), self.name)
            return
        bars = []
        for log in () if self.file else logs:
            printed = read_printed(read_text(log))
            bars.append([series for series in printed if series.source != PRINTED])
            yield [series for series in printed if series.source == PRINTED]
        written: dict[tuple[str, str], Series] = {}
        for name, path in sorted(files.items()):
            if self.file or (
                may_hold_metrics(path) and (is_events(path) or path.stat().st_size < _LARGEST_UNNAMED_FILE)
            ):
                try:
                    for series in read_file(path, name, self.name):
                        _merge(written, series, path)
                except SamerunError as error:
                    problems.append(str(error))
        yield list(written.values())
        yield from bars

    def _only(self, group: list[Series]) -> Series:
        names = matching(self.name, (series.name for series in group))
        if len({words(name) for name in names}) > 1:
            raise SamerunError(f"`{self.name}` could be any of {listed(names)}. Give --metric one of those names.")
        found = [series for series in group if series.name in names]
        for series in found:
            if series.problem:
                raise SamerunError(series.problem)
        longest = max(found, key=lambda series: len(series.points))
        # Events hold float32, so two loggers agree only that far.
        ends = [series.points[-1].value for series in found]
        if not all(math.isclose(end, ends[0], rel_tol=1e-6) for end in ends) and not all(map(math.isnan, ends)):
            sources = listed([series.source for series in found], 5)
            raise SamerunError(f"`{self.name}` has different values in {sources}. Choose one with --metric-file.")
        return longest

    def _absence(self, names: list[str], has_files: bool) -> str:
        if self.file and not has_files:
            return f"no file that the run wrote matches --metric-file {self.file}."
        if self.regex is not None:
            return f"--metric-regex matched nothing in {self.file or PRINTED}."
        advice = "Use --metric-regex for a number with no label, or --metric-file for a file that was not found."
        appeared = f"These did: {listed(names, 40)}." if names else "Nor did any other named number."
        return f"`{self.name}` never appeared. {appeared} {advice}"


def _merge(written: dict[tuple[str, str], Series], series: Series, path: Path) -> None:
    """Keep one series for each name and log, where a log is spread over several files."""
    if is_events(path):
        # Each writer that is opened on a folder starts a new file in it.
        first = written.setdefault((str(Path(series.source).parent), series.name), series)
        if first is not series:
            first.points += series.points
    elif path.name == "trainer_state.json":
        # Each checkpoint has a copy of the history so far.
        key = (path.name, series.name)
        written[key] = max(written.get(key, series), series, key=lambda copy: len(copy.points))
    else:
        written.setdefault((series.source, series.name), series)
