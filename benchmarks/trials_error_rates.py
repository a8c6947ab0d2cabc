"""How often `samerun trials` is wrong, and how soon it stops, over simulated studies.

Every study is looked at after each seed and stops at its first verdict, as a real one does.
Usage: python benchmarks/trials_error_rates.py [--studies 2000] [--max-runs 20]
"""

import argparse
import math
import sys
from collections.abc import Callable

import numpy as np
from scipy import stats

from samerun._driver.trials import statistics
from samerun._driver.trials.statistics import Floats

Shape = Callable[[np.random.Generator, tuple[int, ...]], Floats]


def collapsing(rate: float) -> Shape:
    return lambda rng, size: rng.normal(size=size) - 15.0 * (rng.random(size) < rate)


SHAPES: dict[str, Shape] = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: -rng.lognormal(size=size),
    "collapsing 5%": collapsing(0.05),
    "collapsing 20%": collapsing(0.2),
    "coarse": lambda rng, size: rng.binomial(20, 0.9, size).astype(float),
}


def run(reference: Floats, candidate: Floats, margin: float | None) -> tuple[float, float, float]:
    """The shares of studies that end different and equivalent, and the median number of seeds."""
    studies, most = reference.shape
    different, equivalent = np.zeros(studies, bool), np.zeros(studies, bool)
    used = np.full(studies, most)
    for seeds in range(2, most + 1):
        going = ~(different | equivalent)
        gap = statistics.paired(reference[:, :seeds], candidate[:, :seeds])
        real, within = statistics.decide(gap, seeds, margin, last_look=seeds == most)
        different |= going & real
        equivalent |= going & within
        used[going & (real | within)] = seeds
    return different.mean(), equivalent.mean(), float(np.median(used))


def peeking_t_test(differences: Floats) -> float:
    alarms = [stats.ttest_1samp(differences[:, :n], 0, axis=1).pvalue < 0.05 for n in range(3, len(differences.T) + 1)]
    return float(np.any(alarms, axis=0).mean())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--max-runs", type=int, default=20)
    options = parser.parse_args()
    rng, size = np.random.default_rng(0), (options.studies, options.max_runs)
    allowed = 0.05 + 2 * math.sqrt(0.05 * 0.95 / options.studies)
    print(f"{options.studies} studies per setting, at most {options.max_runs} seeds; sd is the paired difference's")
    print("scores          false different  false equivalent (worst margin)  seeds: gap 3 sd  no gap, margin 2 sd")
    passed = True
    for name, shape in SHAPES.items():
        sd = math.sqrt(2) * shape(rng, (1_000_000,)).std()

        def study(gap: float, margin: float | None, shape: Shape = shape) -> tuple[float, float, float]:
            return run(shape(rng, size), shape(rng, size) + gap, margin)

        false_different = study(0, None)[0]
        false_equivalent = max(study(margin * sd, margin * sd)[1] for margin in (0.5, 1, 2, 4))
        to_differ, to_agree = study(3 * sd, None)[2], study(0, 2 * sd)[2]
        print(f"{name:15} {false_different:15.1%} {false_equivalent:32.1%} {to_differ:16g} {to_agree:20g}")
        passed &= false_different <= allowed and false_equivalent <= allowed and to_differ <= 7
    print(f"a t-test after every seed, normal scores: {peeking_t_test(rng.normal(size=size)):.1%} false different")
    missed = run(SHAPES["normal"](rng, size), collapsing(0.2)(rng, size), 3.0)[1]
    print(f"the limit: 20% of the candidate's runs alone collapse, a gap equal to the margin: {missed:.1%} equivalent")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
