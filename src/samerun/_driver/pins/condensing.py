"""Takes out of a run's record and reports what a pin must not hold, or has no room for."""

import dataclasses
import math
import re
import zlib
from collections.abc import Collection
from pathlib import PurePath
from typing import Any, TypeVar, get_args

import msgspec

from samerun._core.record import schema
from samerun._core.replay import METRIC, Difference, Line, Report, Sample, StepReport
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
_FIRST_WORDS, _LAST_WORDS = 1, 3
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
    """For both sides' reports, so that they stay comparable. A line may quote a sample, and a corner hold one."""
    for line in report.lines:
        line.text = evaluation.reworded(_PATH.sub("/", secrets.hide(line.text)), words=_few_words)
    for traced in report.traced:
        for corners in (traced.starts, traced.ends):
            corners.update({axis: [row[:1] for row in rows] for axis, rows in corners.items()})
    report.pipeline = {name: text for name, text in report.pipeline.items() if _is_harmless(text, secrets)}


def _few_words(text: str) -> str:
    """Those next to a number say what it is."""
    words = list(re.finditer(r"\S+", text))
    if len(words) <= _FIRST_WORDS + _LAST_WORDS + 1:
        return text
    start, end = words[_FIRST_WORDS].start(), words[-_LAST_WORDS - 1].end()
    mark = f"{zlib.crc32(' '.join(text[start:end].split()).encode(errors='replace')):08x}".translate(_LETTERS)
    return f"{text[:start]}~{mark}{text[end:]}"


def _is_harmless(setting: str, secrets: Secrets) -> bool:
    return len(setting) <= 40 and "/" not in setting and secrets.hide(setting) == setting


def reports_of(trial: Trial) -> tuple[list[Report], list[Report]]:
    """The lead's, and the nudged run's. The trial's candidate is the same command, so it shows what does not repeat."""
    numbers = evaluation.Numbers(trial)
    changing = numbers.changing(trial.candidate)
    kept = {*numbers.fields, *numbers.unknown} - changing
    dropped = {line for line, _ in changing.intersection(numbers.unknown)}
    kept = {field for field in kept if field[0] not in dropped} | {(f"{METRIC} #", 0)}
    lead = [dataclasses.replace(_lead(report), lines=_lines(report, kept)) for report in trial.lead]
    nudged = [Report(report.rank, report.ending, report.turns, lines=_lines(report, kept)) for report in trial.nudged]
    nudged[0].steps = [
        StepReport(step.turn, step.optimizer, [], gradients=list(map(_floor, step.gradients)))
        for step in trial.nudged[0].steps
    ]
    return lead, nudged


def _lines(report: Report, kept: Collection[evaluation.Field]) -> list[Line]:
    wanted, lines = {line for line, _ in kept}, []
    for line in report.lines:
        if (template := evaluation.template_of(line.text)) in wanted:
            places = {place for other, place in kept if other == template}
            lines.append(Line(line.turn, evaluation.reworded(line.text, places=places), line.at))
    return lines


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


def trace_of(report: Report, depth: float = math.inf) -> Trace:
    """Of the modules down to that depth."""
    outputs = []
    for traced in (traced for traced in report.traced if traced.module.count(".") < depth or traced.outermost):
        names = ("values", "starts", "ends", "gradients", "columns", "totals")
        numbers = {name: _all_rounded(getattr(traced, name), 19) for name in names}
        outputs.append(dataclasses.replace(traced, inside=[], **numbers))
    return Trace(outputs, [dataclasses.replace(call, inside=[]) for call in report.calls])
