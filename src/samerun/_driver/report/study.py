"""A study as text, Markdown and JSON."""

from collections.abc import Callable, Iterator
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from samerun._driver.report import study_wording as wording
from samerun._driver.report.json import dump
from samerun._driver.report.markdown import as_code, as_inline, as_items, as_sentence
from samerun._driver.report.terminal import labelled
from samerun._driver.report.text import one_line, readable_width
from samerun._driver.trials.curves import Curve, Curves
from samerun._driver.trials.judge import SIDES
from samerun._driver.trials.outcome import Outcome
from samerun._driver.trials.study import Study

STYLES = {"different": "bold red", "undecided": "bold yellow", "equivalent": "bold green", "failed": "red"}


def to_terminal(study: Study, stream: TextIO) -> str:
    return for_stream(lambda width: _lines(study, width), stream)


def for_stream(lines: Callable[[int], Iterator[Text]], stream: TextIO) -> str:
    """The lines at the terminal's width, in colour where `stream` wants it."""
    console = Console(file=stream)
    report = Text("\n").join(lines(readable_width(console.width)))
    if console.no_color:
        return report.plain + "\n"
    with console.capture() as styled:
        console.print(report, soft_wrap=True)
    return styled.get()


def to_markdown(study: Study) -> str:
    heading, *rows = ("| " + " | ".join(map(as_inline, row)) + " |" for row in wording.table(study))
    blocks = [
        f"## samerun: {study.judgement.verdict}",
        as_sentence(wording.conclusion(study)),
        "\n".join(f"- **{side}:** {as_code(label)}" for side, label in zip(SIDES, study.labels, strict=True)),
        "\n".join([heading, "| --- | ---: | ---: | ---: |", *rows]),
        as_items(wording.facts(study)),
    ]
    return "\n\n".join(blocks) + "\n"


def to_json(study: Study, curves: Curves | None = None) -> str:
    return dump(document(study, curves))


def document(study: Study, curves: Curves | None = None) -> dict[str, Any]:
    """Users' CI reads this: keys may be added, and never changed or removed."""
    result = study.judgement
    sides = {}
    for index, side in enumerate(SIDES):
        runs = [pair[index] for pair in study.pairs]
        drawn: list[Curve] = curves.sides[index] if curves else [[] for _ in runs]
        sides[side] = {
            "setup": study.labels[index],
            "failed": wording.failures(study)[index],
            "runs": [run_fields(run, curve) for run, curve in zip(runs, drawn, strict=True)],
        }
    return {
        "verdict": result.verdict,
        "gap": result.gap,
        "interval": result.interval,
        "runs": result.runs,
        "reason": result.reason,
        "message": wording.conclusion(study),
        "metric": study.metric,
        "margin": result.margin,
        "compared": result.compared,
        "runs_needed": result.runs_needed,
        "missable_collapse_rate": result.missable_rate,
        "unseeded": result.unseeded,
        "notes": study.notes,
        "curve_axis": curves.axis if curves else None,
        "sides": sides,
    }


def run_fields(run: Outcome, curve: Curve) -> dict[str, Any]:
    return {
        "seed": run.seed,
        "status": run.status,
        "value": run.value,
        "detail": run.detail,
        "seconds": run.seconds,
        "reused": run.stored,
        "folder": run.folder and str(run.folder),
        "curve": curve,
    }


def _lines(study: Study, width: int) -> Iterator[Text]:
    for side, label in zip(SIDES, study.labels, strict=True):
        yield from labelled(Text(f"{side}: ", "bold"), label, width)
    yield Text()
    rows = [list(map(one_line, row)) for row in wording.table(study)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        cells = (" " * (room - cell_len(cell)) + cell for cell, room in zip(row, widths, strict=True))
        yield Text("  ".join(cells).rstrip(), "bold" if index == 0 or row[0] == "mean" else "")
    yield Text()
    for topic, text in wording.facts(study):
        yield from labelled(Text(f"{topic}:".ljust(9), STYLES.get(topic, "bold")), text, width)
    yield Text()
    verdict = study.judgement.verdict
    yield from labelled(Text(f"{verdict}: ", STYLES[verdict]), wording.conclusion(study), width)
