"""The study behind `why`: is the gap real, and then, what is left of it with each cause undone?

The intervals of each cause's share stay valid however often they are looked at.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from samerun._driver.trials.judge import judge
from samerun._driver.trials.outcome import Outcome
from samerun._driver.trials.runner import Runner
from samerun._driver.trials.setups import Setup, trial_seeds
from samerun._driver.trials.statistics import ENOUGH_SEEDS, Floats, estimate, multiplier
from samerun._driver.trials.study import Progress, Study, clock, run_study
from samerun._driver.why.causes import Cause, Diagnosis

Interval = tuple[float, float]

# The study ends once every share is known to within this much of the gap.
ENOUGH_PRECISION = 0.1

# One seed's runs, by the setup's name.
Round = Mapping[str, Outcome]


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


@dataclass(frozen=True)
class Split:
    """`causes` go from the largest share down. `overlap` is what undoing all at once adds to the sum of their parts.

    `seeds` counts those on which every setup finished.
    """

    causes: tuple[tuple[Cause, Part], ...]
    together: Part
    left: Part
    overlap: Part
    seeds: int

    @property
    def is_precise(self) -> bool:
        parts = (self.left, *(part for _, part in self.causes))
        return self.seeds >= ENOUGH_SEEDS and all(part.doubt <= ENOUGH_PRECISION for part in parts)


@dataclass(frozen=True)
class Explanation:
    """There is no `split` unless the gap is real and some cause can be undone."""

    diagnosis: Diagnosis
    study: Study
    split: Split | None = None
    rounds: tuple[Round, ...] = ()


class Plan:
    """The setups that each seed runs: both sides as they are, without each cause, and without them all."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis
        self._plain = diagnosis.without([])
        self._each = [diagnosis.without([cause]) for cause in diagnosis.causes]
        self._all = diagnosis.without(diagnosis.causes)
        named = {setup.name: setup for pair in (self._plain, *self._each, self._all) for setup in pair}
        self.setups = list(named.values())

    def split(self, rounds: Sequence[Round]) -> Split | None:
        whole = [runs for runs in rounds if all(run.status == "ok" for run in runs.values())]
        if not whole:
            return None
        plain, left = gaps(whole, self._plain), gaps(whole, self._all)
        removed = [plain - gaps(whole, pair) for pair in self._each]
        parts = zip(self.diagnosis.causes, (part_of(amounts, plain) for amounts in removed), strict=True)
        return Split(
            causes=tuple(sorted(parts, key=lambda pair: -pair[1].share)),
            together=part_of(plain - left, plain),
            left=part_of(left, plain),
            overlap=part_of(plain - left - sum(removed), plain),
            seeds=len(whole),
        )


def gaps(rounds: Sequence[Round], sides: tuple[Setup, Setup]) -> Floats:
    reference, candidate = (np.array([runs[side.name].value for runs in rounds], dtype=float) for side in sides)
    difference: Floats = candidate - reference
    return difference


def explain(plan: Plan, runner: Runner, margin: float | None, max_runs: int, progress: Progress) -> Explanation:
    """No run is spent on a cause until the gap is known to be real."""
    diagnosis = plan.diagnosis
    sides = diagnosis.reference, diagnosis.candidate
    study = run_study(*sides, runner, margin, max_runs, progress)
    if study.judgement.reason != "gap" or study.judgement.unseeded or not diagnosis.causes:
        return Explanation(diagnosis, study)
    names = [setup.name for setup in plan.setups]
    rounds: list[Round] = []
    split = None

    def tick() -> None:
        left = runner.seconds_left(plan.setups, max_runs - len(rounds))
        text = f"undoing the causes, seed {len(rounds) + 1} of at most {max_runs}"
        progress(text + (f", at most {clock(left)} left" if left else ""), len(rounds) / max_runs)

    with contextlib.closing(runner.rounds(plan.setups, trial_seeds(max_runs), tick)) as outcomes:
        for runs in outcomes:
            # These come back from the store, although this study may just have made them.
            first = study.pairs[len(rounds)] if len(rounds) < len(study.pairs) else runs[:2]
            rounds.append(dict(zip(names, (*first, *runs[2:]), strict=True)))
            split = plan.split(rounds)
            if split and split.is_precise and len(rounds) >= len(study.pairs):
                break
    pairs = tuple((runs[names[0]], runs[names[1]]) for runs in rounds)
    study = dataclasses.replace(study, pairs=pairs, judgement=judge(pairs, margin))
    return Explanation(diagnosis, study, split, tuple(rounds))
