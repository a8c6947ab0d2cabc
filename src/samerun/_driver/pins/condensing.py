"""Takes out of a run's record and reports what a pin must not hold, or has no room for."""

import dataclasses
import itertools
import math
import re
import zlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeVar, get_args

import msgspec

from samerun._core.record import schema
from samerun._core.replay import COLLECTED, METRIC, Difference, Line, Report, Sample, StepReport
from samerun._core.secrets import Secrets
from samerun._driver.compare import evaluation
from samerun._driver.compare.trial import Trial
from samerun._driver.pins.file import Recorded, Trace
from samerun._driver.records.run import Run

T = TypeVar("T")

# In the place of a file's folder. The file of that name here may have changed since, so no line of it is shown.
_PINNED = "(pinned)"
_MOST_EVALUATED = 512
_MOST_SOURCE_ROWS = 2048
_LABEL_WORDS, _LONGEST_WORD = 3, 32
# As a sample's summary names the shapes of up to three values.
_SHAPES = (shape for axes in range(4) for shape in itertools.product((1, 2, 3), repeat=axes) if math.prod(shape) <= 3)
_TINY = frozenset(zlib.crc32(str(shape).encode()) for shape in _SHAPES)
_PATH = re.compile(r"(?<![\w/])/[^\s/]+/\S+")
_LETTERS = str.maketrans("0123456789", "ghijklmnop")


def rounded(value: float, bits: int) -> float:
    if not math.isfinite(value):
        return value
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(fraction * 2**bits), exponent - bits)


def _all_rounded(value: Any, bits: int) -> Any:
    if isinstance(value, dict):
        return {key: _all_rounded(member, bits) for key, member in value.items()}
    return [_all_rounded(member, bits) for member in value] if isinstance(value, list) else rounded(value, bits)


def _named(file: str) -> str:
    return file and f"{_PINNED}/{PurePath(file).name}"


def without_folders(content: T) -> T:
    def plain(value: Any) -> Any:
        match value:
            case dict():
                return {key: _named(member) if key == "file" else plain(member) for key, member in value.items()}
            case [str(file), int(line), str(function), int() | None as column, int() | None as end]:
                return [_named(file), line, function, column, end]
            case [str(library), str(version), str(file), int(line), str(function)]:
                return [library, version, _named(file), line, function]
            case list() | tuple():
                return list(map(plain, value))
        return value

    return msgspec.convert(plain(msgspec.to_builtins(content, builtin_types=(bytes,))), type(content))


def record_of(run: Run) -> list[Recorded]:
    record = []
    for number, stream in enumerate(run.streams):
        events: dict[type, list[Any]] = {kind: list(stream.all(kind)) for kind in get_args(schema.Event)}
        events[schema.Process] = [dataclasses.replace(stream.process, host="", pid=number)]
        evaluated = 0
        for place, batch in enumerate(events[schema.Samples]):
            evaluated += batch.size * (not batch.training)
            if not batch.training and evaluated > _MOST_EVALUATED:
                events[schema.Samples][place] = dataclasses.replace(batch, fields=[], draws=[])
        listed = {kind.__name__: msgspec.to_builtins(found) for kind, found in events.items() if found}
        record.append(Recorded(listed, stream.status))
    return record


def veil(report: Report, secrets: Secrets) -> None:
    """For both sides' reports, so that they stay comparable. The sums of a few values would give those away."""
    for line in report.lines:
        line.text = _PATH.sub("/", secrets.hide(line.text))
    for traced in report.traced:
        for corners in (traced.starts, traced.ends):
            corners.update({axis: [row[:1] for row in rows] for axis, rows in corners.items()})
    for sample in report.samples:
        sample.summary = [_digested(part) if part[1:] and part[0] in _TINY else part for part in sample.summary]
    report.pipeline = {name: text for name, text in report.pipeline.items() if _is_harmless(text, secrets)}


def _digested(part: list[float]) -> list[float]:
    return [zlib.crc32(str(_all_rounded(part[1:], 12)).encode(), int(part[0]))]


def _mark(template: str) -> str:
    return f"{zlib.crc32(template.encode(errors='replace')):08x}".translate(_LETTERS)


def shortened(lines: list[Line], reported: Mapping[str, list[int]]) -> list[Line | None]:
    """A line that the pin knows keeps only an evaluation's numbers and their labels, since it may quote a sample."""
    found: list[Line | None] = []
    for line in lines:
        mark = _mark(evaluation.template_of(line.text))
        if line.text.startswith(METRIC) or mark not in reported:
            found.append(line if line.text.startswith(METRIC) else None)
            continue
        pieces = evaluation.labelled_numbers(line.text)
        kept = (f"{' '.join(_label(pieces[place][0]))} {pieces[place][1]}" for place in reported[mark])
        found.append(Line(line.turn, " ; ".join([COLLECTED * line.text.startswith(COLLECTED) + mark, *kept]), line.at))
    return found


def _label(text: str) -> list[str]:
    words = text.split()[-_LABEL_WORDS:]
    return [word for word in words if word.isascii() and len(word) <= _LONGEST_WORD and word.count("/") < 2]


def _is_harmless(setting: str, secrets: Secrets) -> bool:
    return len(setting) <= 40 and "/" not in setting and secrets.hide(setting) == setting


def reported_in(trial: Trial) -> dict[str, list[int]]:
    """By a digest of a line's wording, the places of its evaluation's numbers. The candidate is the same command."""
    numbers = evaluation.Numbers(trial)
    changing = numbers.changing(trial.candidate)
    dropped = {line for line, _ in changing.intersection(numbers.unknown)}
    reported: dict[str, list[int]] = {}
    for line, place in sorted({*numbers.fields, *numbers.unknown} - changing):
        if line not in dropped:
            reported.setdefault(_mark(line), []).append(place)
    return reported


def reports_of(trial: Trial, reported: Mapping[str, list[int]]) -> tuple[list[Report], list[Report]]:
    """The lead's, and the nudged run's."""

    def lines(report: Report) -> list[Line]:
        return list(filter(None, shortened(report.lines, reported)))

    lead = [dataclasses.replace(_lead(report), lines=lines(report)) for report in trial.lead]
    nudged = [Report(report.rank, report.ending, report.turns, lines=lines(report)) for report in trial.nudged]
    nudged[0].steps = [
        StepReport(step.turn, step.optimizer, [], gradients=list(map(_floor, step.gradients)))
        for step in trial.nudged[0].steps
    ]
    return lead, nudged


def _floor(gap: Difference) -> Difference:
    return Difference(gap.name, rounded(gap.error, 2), rounded(gap.reference, 2), 0.0, 0.0)


def _lead(report: Report) -> Report:
    trained = {sample for step in report.steps for sample in step.ids}
    return dataclasses.replace(
        report,
        samples=[_sample(sample) for sample in report.samples if sample.id in trained],
        sampled=[dataclasses.replace(one, subset=one.subset and sorted(one.subset)) for one in report.sampled],
        sources={name: rows if len(rows) <= _MOST_SOURCE_ROWS else [] for name, rows in report.sources.items()},
        compiled_at=None,
    )


def _sample(sample: Sample) -> Sample:
    return dataclasses.replace(sample, summary=[[part[0], *_all_rounded(part[1:], 19)] for part in sample.summary])


def trace_of(report: Report, depth: int) -> Trace:
    """Of the modules down to that depth."""
    outputs = []
    for traced in (traced for traced in report.traced if traced.module.count(".") < depth or traced.outermost):
        names = ("values", "starts", "ends", "gradients", "columns", "totals")
        numbers = {name: _all_rounded(getattr(traced, name), 19) for name in names}
        outputs.append(dataclasses.replace(traced, inside=[], **numbers))
    return Trace(outputs, [dataclasses.replace(call, inside=[]) for call in report.calls])
