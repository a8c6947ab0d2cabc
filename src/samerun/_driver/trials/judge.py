"""From paired runs to a verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from samerun._core.errors import SamerunError
from samerun._driver.trials import statistics
from samerun._driver.trials.outcome import Outcome, Pair

Verdict = Literal["different", "equivalent", "undecided"]
Reason = Literal["gap", "failures", "within-margin", "too-few-runs", "uneven-failures", "seed-has-no-effect"]

SIDES = ("reference", "candidate")
# This many distinct values do not repeat in a second run by chance.
_TELLING_VALUES = 5


@dataclass(frozen=True)
class Judgement:
    """`runs` counts seeds per side, and `compared` those that have a value on both.

    `gap` is candidate minus reference. A bound that is not known is infinite. `runs_needed` estimates the further
    seeds per side. `missable_rate` is the share of runs that could collapse without one having been seen.
    `unseeded` lists the sides that did the same on every seed.
    """

    verdict: Verdict
    reason: Reason
    runs: int
    compared: int
    margin: float | None
    gap: float = math.nan
    interval: tuple[float, float] = (-math.inf, math.inf)
    runs_needed: int | None = None
    missable_rate: float | None = None
    unseeded: tuple[str, ...] = ()

    @property
    def is_final(self) -> bool:
        """Whether more runs would be wasted."""
        return self.verdict != "undecided" or self.reason == "seed-has-no-effect"


def require_valid_margin(margin: float | None) -> None:
    if margin is not None and not 0 < margin < math.inf:
        raise SamerunError(f"--margin must be a number above 0, in the metric's own units, not {margin}.")


def judge(pairs: Sequence[Pair], margin: float | None, last_look: bool = True) -> Judgement:
    """The verdict on `pairs`, which must not have been chosen by their results. It may be asked after each pair."""
    require_valid_margin(margin)
    whole = [pair for pair in pairs if pair[0].status == pair[1].status == "ok"]
    if len({run.percent for pair in whole for run in pair}) > 1:
        raise SamerunError("the metric is a percentage in some runs and not in others. Report it one way in all.")
    only_reference, only_candidate = (
        sum(pair[side].status != "ok" == pair[1 - side].status for pair in pairs) for side in (0, 1)
    )
    fails_more = statistics.fails_more_often(only_reference, only_candidate)
    seeds, counts = len(whole), (len(pairs), len(whole), margin)
    if not whole:
        return (
            Judgement("different", "failures", *counts)
            if fails_more
            else Judgement("undecided", "too-few-runs", *counts)
        )

    sides = [[pair[side] for pair in whole] for side in (0, 1)]
    unseeded = tuple(name for name, runs in zip(SIDES, sides, strict=True) if _never_varies(runs))
    gap = statistics.paired(*([run.value or 0.0 for run in runs] for runs in sides))
    mean = float(gap.mean)
    if len(unseeded) == 2 and not fails_more:
        certain = last_look or seeds >= statistics.ENOUGH_SEEDS or all(map(_is_telling, whole[0]))
        reason: Reason = "seed-has-no-effect" if certain else "too-few-runs"
        return Judgement("undecided", reason, *counts, mean, unseeded=unseeded)
    # A side that the seed does not reach has made one run, however often it was repeated. That run may be as far
    # from its own mean as the other side's runs are from theirs.
    if unseeded:
        half = (gap.high - gap.mean) * math.sqrt(seeds + 1) if len(unseeded) == 1 else np.inf
        gap = gap._replace(low=gap.mean - half, high=gap.mean + half)
    measured = (*counts, mean, (float(gap.low), float(gap.high)))
    different, equivalent = statistics.decide(gap, seeds, margin, last_look)
    if different or fails_more:
        return Judgement("different", "gap" if different else "failures", *measured, unseeded=unseeded)
    if equivalent and only_reference != only_candidate:
        return Judgement("undecided", "uneven-failures", *measured, unseeded=unseeded)
    if equivalent and not unseeded:
        return Judgement("equivalent", "within-margin", *measured, missable_rate=statistics.missable_rate(seeds))
    total = None if unseeded or seeds < 2 else statistics.seeds_needed(mean, float(gap.deviation), seeds, margin)
    needed = None if total is None else math.ceil((total - seeds) * len(pairs) / seeds)
    return Judgement("undecided", "too-few-runs", *measured, runs_needed=needed, unseeded=unseeded)


def _never_varies(runs: Sequence[Outcome]) -> bool:
    """Threads and GPUs move a repeated run's last digits, which is not the seed's doing."""
    traces = [_trace(run) for run in runs]
    return len(runs) > 1 and all(
        len(trace) == len(traces[0]) and np.allclose(trace, traces[0], rtol=1e-6, atol=0, equal_nan=True)
        for trace in traces
    )


def _is_telling(run: Outcome) -> bool:
    return len(set(_trace(run))) >= _TELLING_VALUES


def _trace(run: Outcome) -> list[float]:
    return [run.value or 0.0, *(point.value for point in run.curve), *run.losses]
