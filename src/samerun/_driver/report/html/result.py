"""The page of a check or a report."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from samerun._core.findings import Result
from samerun._driver.report import coverage, setups, wording
from samerun._driver.report.html.page import render
from samerun._driver.report.source import places

if TYPE_CHECKING:
    from samerun._driver.report.html.drawing import Picture

# The page must stay small enough to attach to a bug report. Root causes come first, so they keep their pictures.
_PICTURE_BYTES = 1_500_000


def to_html(result: Result) -> str:
    room = _PICTURE_BYTES

    def pictures(evidence: Mapping[str, Any]) -> list["Picture"]:
        nonlocal room
        kept = []
        for picture in _pictures(evidence) if room > 0 else ():
            room -= len(picture.svg)
            if room <= 0:
                break
            kept.append(picture)
        return kept

    findings = [(finding, pictures(finding.evidence)) for finding in result.findings]
    proof = pictures(result.proof or {})
    return render(
        "result.html",
        verdict=result.verdict,
        conclusion=wording.conclusion(result),
        result=result,
        findings=findings,
        proof=proof,
        pictures_left_out=room <= 0,
        coverage=coverage,
        setups=setups,
        wording=wording,
        places=places,
    )


def _pictures(evidence: Mapping[str, Any]) -> Iterator["Picture"]:
    data = {key: value for key, value in evidence.items() if isinstance(value, Mapping | list | tuple)}
    if not data:
        return
    # matplotlib takes most of a second to import.
    from samerun._driver.report.html import grids, plots

    for key, draw in (
        ("draws", grids.draws),
        ("samples_by_rank", grids.samples_by_rank),
        ("orders", grids.orders),
    ):
        if isinstance(rows := data.get(key), Mapping):
            yield from draw(rows)
    for key, plot in (("curves", plots.curves), ("layers", plots.layers)):
        items = data.get(key)
        if isinstance(items, list | tuple) and all(isinstance(item, Mapping) for item in items):
            yield from plot(items)
