"""Does `why` rank the causes of examples/scale_out.py as a full factorial study does?

`why` undoes each cause alone. The factorial study runs every subset of the causes, on other seeds, and takes each
cause's main effect: what undoing it closes, averaged over all states of the others.
Usage: python benchmarks/why_factorial.py [--seeds 10] [--store FOLDER]
"""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from samerun._driver.launch import Launcher, script_command
from samerun._driver.settings import Settings
from samerun._driver.trials.executors import make_executor
from samerun._driver.trials.metrics import Metric
from samerun._driver.trials.runner import Runner, RunOptions
from samerun._driver.trials.setups import Setup, trial_seeds
from samerun._driver.why.causes import Diagnosis, diagnose
from samerun._driver.why.explaining import Part, Plan, explain, gaps, part_of


def quiet(text: str, share: float | None) -> None:
    pass


def main_effects(diagnosis: Diagnosis, runner: Runner, seeds: list[int]) -> dict[str, Part]:
    causes = dict(enumerate(diagnosis.causes))
    subsets = [frozenset(s) for size in range(len(causes) + 1) for s in itertools.combinations(causes, size)]
    sides = {subset: diagnosis.without([causes[index] for index in subset]) for subset in subsets}
    setups = {setup.name: setup for pair in sides.values() for setup in pair}
    rounds = [dict(zip(setups, runs, strict=True)) for runs in runner.rounds(list(setups.values()), seeds)]
    gap = {subset: gaps(rounds, pair) for subset, pair in sides.items()}
    print(f"factorial: {len(setups)} setups on {len(seeds)} seeds")
    return {
        cause.name: part_of(np.mean([gap[s] - gap[s | {i}] for s in subsets if i not in s], 0), gap[frozenset()])
        for i, cause in causes.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--store", type=lambda name: Path(name).absolute())
    options = parser.parse_args()
    os.chdir(Path(__file__).parents[1])
    sides = [
        Setup(name, script_command(["examples/scale_out.py"], n)) for name, n in (("reference", 1), ("candidate", 2))
    ]
    with Launcher() as launcher:
        plan = Plan(diagnose(*sides, Settings(max_samples=0), launcher, quiet))
    with (
        tempfile.TemporaryDirectory() as folder,
        Runner(
            Metric("accuracy"), make_executor(sides, warm=True), RunOptions(options.store or Path(folder))
        ) as runner,
    ):
        split = explain(plan, runner, None, options.seeds, quiet).split
        assert split is not None
        print(f"why: {len(plan.setups)} setups on {split.seeds} seeds")
        effects = main_effects(plan.diagnosis, runner, trial_seeds(2 * options.seeds)[options.seeds :])
    for cause, part in split.causes:
        shown = (
            f"{p.share:5.0%} ({p.share_interval[0]:.0%} to {p.share_interval[1]:.0%})"
            for p in (part, effects[cause.name])
        )
        print(f"{cause.name:22}", "why {:22} factorial {}".format(*shown))
    agree = [cause.name for cause, _ in split.causes] == sorted(effects, key=lambda name: -effects[name].share)
    print("the rankings", "agree" if agree else "differ")
    return 0 if agree and len(effects) == 3 else 1


if __name__ == "__main__":
    sys.exit(main())
