"""Put all runs' curves on one axis that means the same on both sides."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from samerun._driver.trials.metrics import Point
from samerun._driver.trials.outcome import Pair

Curve = list[tuple[float, float]]

_MOST_POINTS = 500


@dataclass(frozen=True)
class Curves:
    """`sides` holds the reference's curves and the candidate's, one for each pair, as (position, value)."""

    axis: str
    sides: tuple[list[Curve], list[Curve]]


def align(pairs: Sequence[Pair], samples_per_step: tuple[int, int] | None = None) -> Curves | None:
    """Steps alone are never the axis: with another global batch, the same step is another amount of training."""
    sides = [[pair[side].curve for pair in pairs] for side in (0, 1)]
    every = [curve for curves in sides for curve in curves if curve]
    if not any(len(curve) > 1 for curve in every):
        return None

    def logged(kind: str) -> bool:
        return all(_advances([getattr(point, kind) for point in curve]) for curve in every)

    axis, kind, scales = "share of the run", None, (1, 1)
    if logged("samples"):
        axis, kind = "samples seen", "samples"
    elif samples_per_step and logged("step"):
        axis, kind, scales = "samples seen", "step", samples_per_step
    elif logged("epoch"):
        axis, kind = "epochs", "epoch"
    first, second = (
        [_placed(curve, kind, scale) for curve in curves] for curves, scale in zip(sides, scales, strict=True)
    )
    return Curves(axis, (first, second))


def _advances(positions: Sequence[float | None]) -> bool:
    """The last position may come twice, from a final evaluation."""
    known = [position for position in positions if position is not None]
    rising = all(a < b for a, b in itertools.pairwise(known[:-1])) and known[-2:] == sorted(known[-2:])
    return len(known) == len(positions) and rising


def _placed(curve: Sequence[Point], kind: str | None, scale: float) -> Curve:
    if kind is not None:
        positions = [getattr(point, kind) * scale for point in curve]
    elif curve and _advances([point.step for point in curve]) and (last := curve[-1].step):
        positions = [(point.step or 0) / last for point in curve]
    else:
        positions = [(index + 1) / len(curve) for index in range(len(curve))]
    placed = list(zip(positions, (point.value for point in curve), strict=True))
    # Counted from the end, so that the last value is always there.
    return placed[:: -(len(placed) // _MOST_POINTS + 1)][::-1]
