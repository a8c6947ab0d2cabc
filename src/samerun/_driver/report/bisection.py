"""A bisection as text, Markdown and JSON. The report of its last pair is a check's."""

import dataclasses
from collections.abc import Iterator
from json import loads
from typing import Any, TextIO

from rich.text import Text

from samerun._core.findings import Result
from samerun._core.messages import inert
from samerun._core.secrets import hide
from samerun._driver.bisecting.outcome import Bisection, Step
from samerun._driver.bisecting.versions import Version
from samerun._driver.report import json, markdown, terminal
from samerun._driver.report.study import for_stream
from samerun._driver.text import count

_STYLES = {"same": "green", "alike": "green", "different": "red", "found": "bold green", "range": "bold yellow"}
_ANSWER_COLUMN = len("undecided") + 2
_MOST_NAMED = 8


def conclusion(bisection: Bisection) -> str:
    """What follows the verdict's one word."""
    suspects, good, noun = bisection.suspects, bisection.good.name, bisection.noun
    if bisection.verdict == "range":
        named = suspects if len(suspects) <= _MOST_NAMED else (suspects[0], "...", suspects[-1])
        who = f"one of {count(len(suspects), noun)}, {', '.join(getattr(one, 'name', '...') for one in named)},"
        doubt = "; all but the last were skipped or undecided"
    else:
        who, doubt = str(suspects[0]), ""
    if bisection.is_repair:
        return hide(f"{who} made the change: it is the first {noun} that trains as the good end does{doubt}")
    return hide(f"{who} is the first {noun} that trains differently from {good}{doubt}")


def describe(step: Step) -> str:
    against = "itself" if step.reference == step.candidate else step.reference.name
    return hide(f"{step.candidate} against {against}" + f": {step.detail}" * bool(step.detail))


def remarks(bisection: Bisection) -> list[str]:
    unproven = (
        f"A {bisection.noun} marked `alike` lacks the difference that the ends have, but was not proved the same. It "
        "could differ in another way."
    )
    return [*map(hide, bisection.notices), *([] if bisection.is_proved else [unproven])]


def with_conclusion(bisection: Bisection) -> Result:
    """The pair's result with the bisection's words among its notices, for the formats that only know a check."""
    skipped = [f"{step.answer.capitalize()}: {describe(step)}." for step in bisection.steps if step.differs is None]
    notices = f"Bisection: {conclusion(bisection)}.", *skipped, *remarks(bisection), *bisection.result.notices
    return dataclasses.replace(bisection.result, notices=notices)


def to_terminal(bisection: Bisection, stream: TextIO) -> str:
    summary = for_stream(lambda width: _lines(bisection, width), stream)
    return f"{terminal.to_terminal(bisection.result, stream)}\n{inert(summary)}"


def to_markdown(bisection: Bisection) -> str:
    blocks = [
        f"## samerun: {bisection.verdict}",
        markdown.as_inline(conclusion(bisection)) + ".",
        markdown.as_items([(step.answer, describe(step)) for step in bisection.steps]),
        markdown.as_items([("notice", text) for text in remarks(bisection)]),
    ]
    return "\n\n".join([*filter(None, blocks), markdown.to_markdown(bisection.result)])


def to_json(bisection: Bisection) -> str:
    """Users' CI reads this: keys may be added, and never changed or removed."""
    steps = [
        {
            "reference": _version(step.reference),
            "candidate": _version(step.candidate),
            "answer": step.answer,
            "detail": step.detail,
            "resumed": step.is_resumed,
        }
        for step in bisection.steps
    ]
    return json.dump(
        {
            "verdict": bisection.verdict,
            "message": conclusion(bisection),
            "package": bisection.package,
            "good": _version(bisection.good),
            "bad": _version(bisection.bad),
            "change": _version(bisection.suspects[0]) if bisection.verdict == "found" else None,
            "suspects": list(map(_version, bisection.suspects)),
            "repair": bisection.is_repair,
            "proved": bisection.is_proved,
            "steps": steps,
            "notices": remarks(bisection),
            "pair": dict(zip(("reference", "candidate"), map(_version, bisection.pair), strict=True)),
            "check": loads(json.to_json(bisection.result)),
        }
    )


def _version(version: Version) -> dict[str, Any]:
    return {"id": version.id, "name": version.name, "title": hide(version.title)}


def _lines(bisection: Bisection, width: int) -> Iterator[Text]:
    yield Text(f"The bisection took {count(len(bisection.steps), 'check')}:", "bold")
    for step in bisection.steps:
        label = Text(step.answer.ljust(_ANSWER_COLUMN), _STYLES.get(step.answer, "yellow"))
        yield from terminal.labelled(label, describe(step), width)
    if notices := remarks(bisection):
        yield Text()
    for text in notices:
        yield from terminal.labelled(Text("notice: ", "bold"), text, width)
    yield Text()
    verdict = Text(f"{bisection.verdict}: ", _STYLES[bisection.verdict])
    yield from terminal.labelled(verdict, conclusion(bisection), width)
