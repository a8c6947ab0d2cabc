"""An explained gap as text, Markdown and JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, TextIO

from rich.text import Text

from samerun._driver.report import why_wording as wording
from samerun._driver.report.json import dump, finding_fields
from samerun._driver.report.markdown import as_code, as_inline, as_items, as_sentence
from samerun._driver.report.study import STYLES, document, for_stream, run_fields
from samerun._driver.report.terminal import labelled
from samerun._driver.trials.curves import Curves
from samerun._driver.trials.judge import SIDES
from samerun._driver.why.causes import Cause
from samerun._driver.why.explaining import Explanation, Part


def to_terminal(explanation: Explanation, stream: TextIO) -> str:
    return for_stream(lambda width: _lines(explanation, width), stream)


def to_markdown(explanation: Explanation) -> str:
    study = explanation.study
    rows = ["| " + " | ".join(map(as_inline, row)) + " |" for row in wording.table(explanation)]
    blocks = [
        f"## samerun: {study.judgement.verdict}",
        as_sentence(wording.conclusion(explanation)),
        "\n".join(f"- **{side}:** {as_code(label)}" for side, label in zip(SIDES, study.labels, strict=True)),
        "\n".join([rows[0], "| --- | ---: | ---: | ---: |", *rows[1:]]) if rows else "",
        as_items([*wording.causes(explanation), *wording.facts(explanation)]),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_json(explanation: Explanation, curves: Curves | None = None) -> str:
    """A study's keys, and more. Users' CI reads this: keys may be added, and never changed or removed."""
    diagnosis, split, rounds = explanation.diagnosis, explanation.split, explanation.rounds
    measured = split.causes if split else [(cause, None) for cause in diagnosis.causes]
    undone = [name for name in (rounds[0] if rounds else ()) if name not in SIDES]
    return dump(
        {
            **document(explanation.study, curves),
            "message": wording.conclusion(explanation),
            "causes": [_cause(*pair) for pair in (*measured, *((cause, None) for cause in diagnosis.others))],
            **{name: split and asdict(getattr(split, name)) for name in ("together", "left", "overlap")},
            "undone": {name: [run_fields(runs[name], []) for runs in rounds] for name in undone},
        }
    )


def _cause(cause: Cause, part: Part | None) -> dict[str, Any]:
    return {
        "codes": cause.codes,
        "part": part and asdict(part),
        "not_undone": cause.obstacle or None,
        "findings": [finding_fields(finding) for finding in cause.findings],
    }


def _lines(explanation: Explanation, width: int) -> Iterator[Text]:
    study = explanation.study
    for side, label in zip(SIDES, study.labels, strict=True):
        yield from labelled(Text(f"{side}: ", "bold"), label, width)
    yield Text()
    if causes := wording.causes(explanation):
        for code, text in causes:
            yield from labelled(Text(f"{code}: ", "bold"), text, width, indent=2)
        yield Text()
    if rows := wording.table(explanation):
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        for index, (name, *cells) in enumerate(rows):
            yield Text("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]), "" if index else "bold")
        yield Text()
    for topic, text in wording.facts(explanation):
        yield from labelled(Text(f"{topic}:".ljust(9), STYLES.get(topic, "bold")), text, width)
    yield Text()
    verdict = study.judgement.verdict
    yield from labelled(Text(f"{verdict}: ", STYLES[verdict]), wording.conclusion(explanation), width)
