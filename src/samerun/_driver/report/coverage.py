"""The coverage table and the first steps, as the cells that every format shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from samerun._core.findings import Coverage, Result

FIRST_STEPS_CAPTION = "First steps, on the same weights and samples. Norms are taken before clipping."
FIRST_STEPS_HEADINGS = ("step", "reference loss", "candidate loss", "reference norm", "candidate norm")


@dataclass(frozen=True)
class Row:
    parts: str
    status: str
    details: str


def rows(result: Result) -> list[Row]:
    """Parts that have one status for one reason share a row."""
    alike: dict[object, list[Coverage]] = {}
    for part in result.coverage:
        key = part.status, part.codes, part.masked, part.reason, "" if part.reason else part.extent
        alike.setdefault(key, []).append(part)
    return [Row(", ".join(one.part for one in parts), parts[0].status, _details(parts)) for parts in alike.values()]


def _details(parts: Sequence[Coverage]) -> str:
    first = parts[0]
    codes = ", ".join(first.codes)
    if codes and first.masked:
        codes += ", which may hide another cause"
    if len({one.extent for one in parts}) > 1:
        extents = [f"compared for {one.part}: {one.extent}" for one in parts if one.extent]
    else:
        extents = [f"compared: {first.extent}" if first.extent and (codes or first.reason) else first.extent]
    return "; ".join(filter(None, [codes, first.reason, *extents]))


def first_steps(result: Result) -> list[tuple[str, ...]]:
    """The cells under FIRST_STEPS_HEADINGS, for the steps of which anything is known."""
    found = []
    for step in result.first_steps:
        values = step.reference_loss, step.candidate_loss, step.reference_norm, step.candidate_norm
        if any(value is not None for value in values):
            found.append((str(step.step), *("-" if value is None else f"{value:#.5g}" for value in values)))
    return found
