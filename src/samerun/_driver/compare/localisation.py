"""Finds the first module at which two traced steps part, and how the loss weighs each micro-batch."""

import collections
import math
import statistics
from collections.abc import Iterable, Iterator
from typing import Literal

from samerun._core.findings import LibraryLine, Location
from samerun._core.replay import VIEWS, Frame, Report, Traced
from samerun._driver.records.replayed import Parting

_Pairs = list[tuple[list[float], list[float]]]


def location(frame: Frame | None, inside: Iterable[LibraryLine] = ()) -> Location | None:
    return None if frame is None else Location(frame[0], frame[1], frame[3], frame[4], tuple(inside))


class _Output:
    """One output of one module: the reference's micro-batches and the candidate's."""

    def __init__(self, theirs: list[Traced], own: list[Traced]) -> None:
        self.theirs, self.own = theirs, own
        self.first = own[0]

    def pairs(self, field: str, axis: int) -> list[_Pairs]:
        """Each sample's numbers beside the reference's, in groups that share a micro-batch on both sides."""

        def rows(traced: Traced) -> Iterator[tuple[int, list[float]]]:
            found = getattr(traced, field)
            return zip(traced.ids, found if field == "columns" else found.get(axis, ()), strict=False)

        known = {sample: (batch, row) for batch, traced in enumerate(self.theirs) for sample, row in rows(traced)}
        groups: dict[tuple[int, int], _Pairs] = collections.defaultdict(list)
        for batch, traced in enumerate(self.own):
            for sample, row in rows(traced):
                if sample in known:
                    groups[batch, known[sample][0]].append((row, known[sample][1]))
        return list(groups.values())

    @property
    def is_joined(self) -> bool:
        return any(len(traced.ids) not in traced.shape for traced in self.theirs + self.own)

    @property
    def is_split(self) -> bool:
        """Under tensor parallelism, ranks with the same samples each have a part of their features."""
        is_shared = min(self.first.ids) > 0 and any(other.ids == self.first.ids for other in self.own[1:])
        return is_shared and all(map(self.is_padded, self.first.values))

    def is_padded(self, axis: int) -> bool:
        at = 0 if axis == VIEWS else axis
        return len({(*t.shape[:at], t.shape[at] // len(t.ids), *t.shape[at + 1 :]) for t in self.theirs + self.own}) > 1

    def error_in_totals(self) -> float:
        """Zero where the sides do not have as many elements, since their sums then say nothing."""
        sides = self.theirs, self.own
        if len({sum(math.prod(traced.shape) for traced in side) for side in sides}) > 1:
            return 0.0
        theirs, own = ([sum(column) for column in zip(*(t.totals for t in side), strict=True)] for side in sides)
        scales = theirs[0], theirs[0], theirs[2]
        return max(abs(a - b) / (scale or 1.0) for a, b, scale in zip(theirs, own, scales, strict=True))

    def forward_error(self) -> tuple[float, int] | None:
        """Along the axis that fits best, which is the samples' if any is."""
        errors = []
        for axis in self.first.values:
            for field in ("starts", "ends") if self.is_padded(axis) else ("values",):
                pairs = [pair for batch in self.pairs(field, axis) for pair in batch]
                if pairs and all(len(own) == len(theirs) for own, theirs in pairs):
                    gap = max(abs(a - b) for own, theirs in pairs for a, b in zip(own, theirs, strict=True))
                    errors.append((gap / (max(theirs[0] for _, theirs in pairs) or 1.0), axis))
        return min(errors, default=None)

    def parting(self, direction: Literal["forward", "backward"], error: float) -> Parting:
        first = self.first
        lines = (location(frame, first.inside) for frame in (first.built_at, first.called_at))
        return Parting(direction, first.module, first.kind, error, *lines)


def _factor(pairs: _Pairs, slack: float) -> float | None:
    """The one number that turns the reference's rows into the candidate's. NaN where there is no gradient."""
    size = max(theirs[0] for _, theirs in pairs)
    if not size:
        return math.nan if not any(own[0] for own, _ in pairs) else None
    factor = sum(own[0] for own, _ in pairs) / sum(theirs[0] for _, theirs in pairs)
    fits = all(
        abs(a - factor * b) <= slack * factor * size for own, theirs in pairs for a, b in zip(own, theirs, strict=True)
    )
    return factor if fits else None


def _factors(batches: list[_Pairs], slack: float) -> list[float] | None:
    factors = [_factor(pairs, slack) for pairs in batches]
    return None if None in factors else [factor for factor in factors if factor and not math.isnan(factor)]


def _column_factors(output: _Output, slack: float) -> list[float] | None:
    """Where the loss has a term for each group of columns, only one term may be weighted wrongly."""
    batches = output.pairs("columns", 0)
    if len({len(row) for pairs in batches for pair in pairs for row in pair}) > 1:
        return None
    found = []
    for column in range(len(batches[0][0][0])) if batches else ():
        factors = _factors([[([a[column]], [b[column]]) for a, b in pairs] for pairs in batches], slack)
        if factors is None:
            return None
        found += [factors] * bool(factors)
    several = all(len(pairs) > 1 for pairs in batches)
    return max(found, key=lambda factors: max(factors) / min(factors)) if found and several else None


def localise(
    lead: list[Report], candidate: list[Report], floor: float, ragged: bool
) -> tuple[Parting | None, list[float] | None]:
    """Where they part or, if the loss only weighs micro-batches differently, each one's factor."""
    sides: list[dict[str, list[Traced]]] = [collections.defaultdict(list), collections.defaultdict(list)]
    for side, reports in zip(sides, (lead, candidate), strict=True):
        for traced in (traced for report in reports for traced in report.traced):
            side[traced.key].append(traced)
    slack = max(1e-4, 100 * floor)
    compared = []
    for output in (_Output(sides[0][key], own) for key, own in sides[1].items() if key in sides[0]):
        if output.is_split:
            continue
        if ragged and output.is_joined:
            if not (error := output.error_in_totals()) <= slack:
                return output.parting("forward", error), None
        elif (found := output.forward_error()) is not None:
            if not found[0] <= slack:
                return output.parting("forward", found[0]), None
            if output.first.backward_order is not None:
                compared.append((output, found[1]))
    compared.sort(key=lambda pair: (pair[0].first.backward_order, not pair[0].first.outermost))
    return _in_backward(compared, slack)


def _in_backward(compared: list[tuple[_Output, int]], slack: float) -> tuple[Parting | None, list[float] | None]:
    expected: float | None = None
    later: _Output | None = None
    unfitting: Parting | None = None
    for output, axis in compared:
        batches = output.pairs("gradients", axis)
        factors = _factors(batches, slack)
        if factors == []:
            continue
        meets_the_loss = later is None or output.first.outermost
        if factors is None and meets_the_loss:
            factors = _column_factors(output, slack)
        # Padding may get a gradient that goes no further, so the layer before decides.
        if factors is None and later is None and output.first.outermost and output.is_padded(axis):
            unfitting = Parting("backward", "", "loss", 1.0)
            continue
        if factors and max(factors) > (1 + 3 * slack) * min(factors):
            return None, factors
        factor = statistics.fmean(factors) if factors else math.inf
        error = abs(factor / (expected or factor) - 1) if factors else 1.0
        if error > 3 * slack:
            return (
                Parting("backward", "", "loss", error)
                if meets_the_loss or later is None
                else later.parting("backward", error)
            ), None
        expected, later = expected or factor, output
    return unfitting if later is None else None, None
