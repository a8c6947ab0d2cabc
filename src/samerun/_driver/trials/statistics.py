"""Intervals and tests that stay valid however often they are looked at.

A t-test after every seed raises one false alarm in five. These bounds instead hold for all numbers of
seeds at once, so a study may stop when it likes, and be extended later. The interval is Lai's (1976)
confidence sequence for a normal mean of unknown variance: the set of means whose likelihood ratio
against a mixture of effect sizes has not reached 1 / alpha (Ville's inequality).

Each function takes arrays whose last axis is the seed, so that one call judges many studies.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

CONFIDENCE = 0.95
ENOUGH_SEEDS = 5

# The 5% of error is shared out: 0.1% to each of 2, 3 and 4 seeds (these are Student's quantiles), a
# little to the test on failed runs, and the rest to every look from ENOUGH_SEEDS on.
_EARLY_QUANTILES = {2: 636.62, 3: 31.60, 4: 12.93}
_FAILURE_ALPHA = 0.005
_SEQUENCE_ALPHA = 0.042
# The mixture's variance, in squared deviations. It favours the large gaps that few runs can show.
_EFFECT_VARIANCE = 3.0
_LONGEST_FORECAST = 1000


class Estimate(NamedTuple):
    """The mean of paired differences. `low` and `high` are infinite for a single seed."""

    mean: Floats
    deviation: Floats
    low: Floats
    high: Floats


def multiplier(seeds: int) -> float:
    """The half-width of the interval, in standard errors."""
    if seeds < ENOUGH_SEEDS:
        return _EARLY_QUANTILES.get(seeds, math.inf)
    spread = 1 + seeds * _EFFECT_VARIANCE
    ratio = (math.sqrt(spread) / _SEQUENCE_ALPHA) ** (2 / seeds)
    return math.sqrt((seeds - 1) * (ratio - 1) / (1 - ratio / spread))


def estimate(differences: ArrayLike, least_deviation: ArrayLike = 0.0) -> Estimate:
    """The interval for any quantity with one value per seed, such as a contrast among several setups."""
    values = np.asarray(differences, dtype=np.float64)
    seeds = values.shape[-1]
    mean = values.mean(-1)
    if seeds < 2:
        return Estimate(mean, np.full_like(mean, np.nan), mean - np.inf, mean + np.inf)
    deviation = np.maximum(values.std(-1, ddof=1), least_deviation)
    half = multiplier(seeds) * deviation / math.sqrt(seeds)
    return Estimate(mean, deviation, mean - half, mean + half)


def paired(reference: ArrayLike, candidate: ArrayLike) -> Estimate:
    """The interval for candidate minus reference."""
    first, second = np.asarray(reference, dtype=np.float64), np.asarray(candidate, dtype=np.float64)
    scores = np.concatenate([first, second], -1)
    # Rounding in the subtraction is no evidence of a gap.
    least = 1e-12 * np.abs(scores).max(-1)
    if first.shape[-1] < ENOUGH_SEEDS:
        # A coarse score (correct answers out of 50) easily repeats one difference three times.
        steps = np.diff(np.sort(scores, -1), axis=-1)
        resolution = np.where(steps > least[..., None], steps, np.inf).min(-1)
        least = np.where(np.isfinite(resolution), resolution / math.sqrt(6), least)
    return estimate(second - first, least)


def decide(gap: Estimate, seeds: int, margin: float | None, last_look: bool) -> tuple[Flags, Flags]:
    """Whether each study is (different, equivalent). At most one holds.

    A gap that is real and may yet prove to be within the margin is only called different at the last look.
    """
    real = (gap.low > 0) | (gap.high < 0)
    if margin is None:
        return real, np.zeros_like(real)
    within = (gap.low > -margin) & (gap.high < margin)
    different = real & ~within & (last_look | (np.abs(gap.mean) >= margin))
    return different, within & (seeds >= ENOUGH_SEEDS)


def seeds_needed(mean: float, deviation: float, seeds: int, margin: float | None) -> int | None:
    """How many seeds in all would decide, if the mean and deviation stayed as they are. None if too many."""
    for count in range(seeds + 1, _LONGEST_FORECAST + 1):
        half = multiplier(count) * deviation / math.sqrt(count)
        if margin is not None and abs(mean) + half < margin:
            return max(count, ENOUGH_SEEDS)
        if half < abs(mean):
            return count
    return None


def missable_rate(seeds: int) -> float:
    """The highest rate of an event that this many runs have a 5% chance of never showing."""
    return float(1 - (1 - CONFIDENCE) ** (1 / seeds))


def fails_more_often(only_reference: int, only_candidate: int) -> bool:
    """Whether the seeds on which just one side failed lean too far one way to be a fair coin.

    The likelihood ratio is mixed over Jeffreys' prior, so this too may be asked after every seed.
    """
    total = only_reference + only_candidate
    log_beta = math.lgamma(only_reference + 0.5) + math.lgamma(only_candidate + 0.5) - math.lgamma(total + 1)
    return total * math.log(2) + log_beta - math.log(math.pi) >= -math.log(_FAILURE_ALPHA)
