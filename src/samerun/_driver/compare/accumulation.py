"""Finds the micro-batches whose gradients are computed, and are not in the gradient that the optimizer gets."""

import itertools

import numpy as np

from samerun._core.replay import Contribution, Report
from samerun._driver.compare.localisation import location
from samerun._driver.records.replayed import Gap

_SLACK = 1e-3


def lost_micro_batches(lead: list[Report], candidate: list[Report], turn: int) -> list[Gap]:
    """Only where all of them together would have made the reference's gradient, so that nothing else is the cause."""
    first = candidate[0]
    count = len(first.contributions)
    if count < 2 or any(len(report.contributions) != count for report in candidate):
        return []
    theirs, own = lead[0].stepped_with, first.stepped_with
    sizes = {name: len(values) for one in first.contributions for name, values in one.values.items()}
    sizes = {name: size for name, size in sizes.items() if len(theirs.get(name, ())) == size}

    def joined(values: dict[str, list[float]]) -> np.ndarray:
        listed = (values[name] if len(values.get(name, ())) == size else [0.0] * size for name, size in sizes.items())
        return np.array([*itertools.chain.from_iterable(listed)])

    parts = np.sum([[joined(one.values) for one in report.contributions] for report in candidate], axis=0)
    wanted, stepped = joined(theirs), joined(own)
    if not np.isfinite([*parts, wanted, stepped]).all():
        return []
    if not _points_along(wanted, parts.sum(0)) or _points_along(stepped, wanted):
        return []
    shares = np.linalg.lstsq(parts.T, stepped, rcond=None)[0]
    is_kept = shares > shares.max() / 2
    lost = [place for place in range(count) if parts[place].any() and not is_kept[place]]
    if not lost or not _points_along(stepped, parts[is_kept].sum(0)):
        return []
    # One `zero_grad` after the last of them erases them all.
    last = first.contributions[lost[-1]]
    which = ", ".join(str(place + 1) for place in lost)
    what = f"of a step's {count} micro-batches, the gradient of number{'s' * (len(lost) > 1)} {which} is"
    at = location(last.at, last.inside if _is_a_librarys_doing(last, first) else ())
    return [Gap("lost", what, "zeroed" if last.is_zeroed else "dropped", "kept", turn, at)]


def _is_a_librarys_doing(last: Contribution, report: Report) -> bool:
    """One that only passes on the user's own `zero_grad` or `backward` is not to blame."""
    if last.is_zeroed:
        return bool(last.inside) and last.inside[-1][4] != "zero_grad"
    return report.library_accumulates


def _points_along(one: np.ndarray, other: np.ndarray) -> bool:
    """Clipping, and the mean over ranks, change only a gradient's length."""
    if not (one.any() and other.any()):
        return False
    return bool(np.linalg.norm(one / np.linalg.norm(one) - other / np.linalg.norm(other)) < _SLACK)
