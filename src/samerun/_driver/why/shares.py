"""The part of a gap that a change removes, with intervals that stay valid however often they are looked at."""

import math
from dataclasses import dataclass

import numpy as np

from samerun._driver.trials.statistics import Floats, estimate, multiplier

Interval = tuple[float, float]


@dataclass(frozen=True)
class Part:
    """`amount` is in the metric's units, with the gap's sign if it adds to the gap. A share of 1 is the whole gap."""

    amount: float
    interval: Interval
    share: float
    share_interval: Interval

    @property
    def doubt(self) -> float:
        """Half the width of the share's interval."""
        return (self.share_interval[1] - self.share_interval[0]) / 2


def part_of(parts: Floats, gaps: Floats) -> Part:
    """Both hold one value for each seed."""
    amount, gap = estimate(parts), float(gaps.mean())
    share = float(amount.mean) / gap if gap else math.nan
    return Part(float(amount.mean), (float(amount.low), float(amount.high)), share, _share_interval(parts, gaps))


def _share_interval(parts: Floats, gaps: Floats) -> Interval:
    """Fieller's: every share s for which the interval of `parts - s * gaps` holds 0.

    So it allows for the doubt about the gap itself, and has no bounds while the gap may be 0.
    """
    if len(gaps) < 2:
        return -math.inf, math.inf
    means = np.array([parts.mean(), gaps.mean()])
    form = np.outer(means, means) - multiplier(len(gaps)) ** 2 / len(gaps) * np.cov(parts, gaps)
    (constant, linear), (_, square) = form.tolist()
    if square <= 0:
        return -math.inf, math.inf
    root = math.sqrt(max(linear**2 - square * constant, 0.0))
    return (linear - root) / square, (linear + root) / square
