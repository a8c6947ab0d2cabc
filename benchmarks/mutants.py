"""Changes one number, flag or call of a correct script, on the candidate only, and counts samerun's verdicts.

The scripts are in tests/mutation/scripts, and tests/mutation/truth.py says which mutants count. It fails unless every
original is "same", no mutant is, 95% are "different", and 85% are named by more than step-mismatch. With
--pinned, a pin of the original takes the reference's place, and only the first two must hold.
"""

import argparse
import collections
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common  # noqa: F401  (puts the tests' helpers on the path)
from mutation.scoring import SCRIPTS, Mutant, Score, drawn, pinned, score, score_original, with_effects
from mutation.truth import COUNTING, Truth

from samerun._driver.launch import Launcher

LEAST_DIFFERENT, LEAST_NAMED = 0.95, 0.85
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samerun-mutants"
# By script.
Pins = dict[str, Path]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--count", type=int, default=200, help="how many mutants that count (default: 200)")
    add("--only", choices=SCRIPTS, action="append", metavar="SCRIPT", help="of those, only this script's; repeatable")
    add("--pick", type=numbers, metavar="N,N...", help="only these mutants, and no originals")
    add("--originals", action="store_true", help="check only the unchanged scripts")
    add("--truth-only", action="store_true", help="find and cache which mutants count, and check nothing")
    add("--pinned", type=int, metavar="N", help="check against a pin that was made on N processes")
    add("--jobs", type=int, default=1, help="runs or checks at a time (default: 1)")
    add("--folder", type=Path, default=CACHE, help=f"for the ground truth, scripts and reports (default: {CACHE})")
    return parser.parse_args()


def numbers(text: str) -> set[int]:
    return {int(number) for number in text.split(",")}


def described(mutant: Mutant) -> str:
    place = f"{mutant.script}:{mutant.mutation.line}"
    return f"{mutant.number:4} {place:30} {mutant.form:6} {str(mutant.mutation)[:56]:56}"


def judged(scored: Score) -> str:
    alarms = " ".join(f"{code}:{line or '?'}" for code, line in scored.alarms)
    return f"{scored.verdict:9} {scored.seconds:5.1f}s {alarms}{scored.reason}"


def pins_of(scripts: list[str], options: argparse.Namespace, launcher: Launcher, pool: ThreadPoolExecutor) -> Pins:
    folder = options.folder / f"pins-{options.pinned}"
    pins = dict(zip(scripts, pool.map(lambda s: pinned(s, options.pinned, folder / s, launcher), scripts), strict=True))
    sizes = sorted(pin.stat().st_size / 1000 for pin in pins.values())
    print(f"pins of {sizes[0]:.0f} to {sizes[-1]:.0f} kB", flush=True)
    return pins


def originals_are_same(
    scripts: list[str], pins: Pins, folder: Path, launcher: Launcher, pool: ThreadPoolExecutor
) -> bool:
    same = 0
    scores = pool.map(
        lambda script: score_original(script, folder / "originals" / script, launcher, pins.get(script)), scripts
    )
    for script, scored in zip(scripts, scores, strict=True):
        print(f"original {script:26} {judged(scored)}", flush=True)
        same += scored.verdict == "same"
    print(f"of {len(scripts)} originals: {same} same", flush=True)
    return same == len(scripts)


def counting_mutants(options: argparse.Namespace, launcher: Launcher, pool: ThreadPoolExecutor) -> list[Mutant]:
    truth = Truth(launcher, options.folder / f"truth-{options.seed}.json")
    mutants = [mutant for mutant in drawn(options.seed) if not options.pick or mutant.number in options.pick]
    counting, effects = [], collections.Counter()
    for mutant, effect in with_effects(mutants, truth, options.count, pool.map):
        if options.only and mutant.script not in options.only:
            continue
        effects[effect] += 1
        if effect in COUNTING:
            counting.append(mutant)
        if options.truth_only or (options.pick and effect not in COUNTING):
            print(described(mutant), effect, flush=True)
    print(f"of {effects.total()} changes:", ", ".join(f"{n} {effect}" for effect, n in effects.most_common()))
    return counting


def targets_are_met(
    mutants: list[Mutant], pins: Pins, folder: Path, launcher: Launcher, pool: ThreadPoolExecutor
) -> bool:
    verdicts, named = collections.Counter(), 0
    scores = pool.map(
        lambda mutant: score(mutant.files(), folder / str(mutant.number), launcher, pins.get(mutant.script)), mutants
    )
    for mutant, scored in zip(mutants, scores, strict=True):
        print(described(mutant), judged(scored), flush=True)
        verdicts[scored.verdict] += 1
        named += scored.named
    total = len(mutants)
    counts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in ("same", "unproven", "error", "different"))
    print(f"of {total} mutants: {counts}; {named} named by more than step-mismatch. Reports are in {folder}")
    enough = verdicts["different"] >= LEAST_DIFFERENT * total and named >= LEAST_NAMED * total
    return total > 0 and (enough or bool(pins)) and not verdicts["same"]


def main() -> bool:
    options = arguments()
    folder = options.folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # A check takes the working directory for the user's project.
    os.chdir(folder)
    with ThreadPoolExecutor(options.jobs) as pool, Launcher() as launcher:
        try:
            passed, scripts = True, options.only or list(SCRIPTS)
            pins = pins_of(scripts, options, launcher, pool) if options.pinned else {}
            if options.originals or not (options.truth_only or options.pick):
                passed = originals_are_same(scripts, pins, folder, launcher, pool)
            if options.originals:
                return passed
            mutants = counting_mutants(options, launcher, pool)
            if options.truth_only:
                return True
            return targets_are_met(mutants, pins, folder / f"seed-{options.seed}", launcher, pool) and passed
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


if __name__ == "__main__":
    sys.exit(not main())
