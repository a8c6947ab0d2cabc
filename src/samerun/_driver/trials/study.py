"""A whole study: paired runs until the answer is known."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.secrets import hide
from samerun._driver.trials.judge import Judgement, judge, require_valid_margin
from samerun._driver.trials.names import words
from samerun._driver.trials.outcome import Pair
from samerun._driver.trials.results import read_results
from samerun._driver.trials.runner import Runner, all_crashed
from samerun._driver.trials.setups import Setup, trial_seeds
from samerun._driver.trials.statistics import ENOUGH_SEEDS

Progress = Callable[[str, float | None], None]

DEFAULT_MAX_RUNS = 20


@dataclass(frozen=True)
class Study:
    """`labels` are the two commands, or the two names in a table. `reseeded` lists the sides seeded from inside."""

    metric: str
    labels: tuple[str, str]
    pairs: tuple[Pair, ...]
    judgement: Judgement
    notes: tuple[str, ...] = ()
    reseeded: tuple[str, ...] = ()
    from_table: bool = False


def require_valid_limits(margin: float | None, max_runs: int) -> None:
    require_valid_margin(margin)
    if max_runs < 2:
        raise SamerunError(f"--max-runs counts seeds per side, and a spread needs 2 or more, not {max_runs}.")


def run_study(
    reference: Setup,
    candidate: Setup,
    runner: Runner,
    margin: float | None = None,
    max_runs: int = DEFAULT_MAX_RUNS,
    progress: Progress = lambda text, share: None,
) -> Study:
    """Stop at the first seed that decides. The verdict does not depend on how many runs went on at once."""
    require_valid_limits(margin, max_runs)
    setups = (reference, candidate)
    pairs: list[Pair] = []
    judgement = judge(pairs, margin)

    def tick() -> None:
        guess = len(pairs) + (judgement.runs_needed or max_runs) if len(pairs) >= ENOUGH_SEEDS else ENOUGH_SEEDS
        expected = min(guess, max_runs)
        text = f"seed {len(pairs) + 1} of at most {max_runs}"
        if judgement.compared:
            text += f", gap so far {judgement.gap:.3g}"
        likely, longest = (runner.seconds_left(setups, seeds - len(pairs)) for seeds in (expected, max_runs))
        if likely is not None and longest is not None:
            text += f", {clock(likely)} to {clock(longest)} left" if expected < max_runs else f", {clock(likely)} left"
        if runner.outdated_by:
            text += f"; stored runs are made again, as {runner.outdated_by} has changed"
        progress(text, len(pairs) / expected)

    with contextlib.closing(runner.rounds(setups, trial_seeds(max_runs), tick)) as rounds:
        for first, second in rounds:
            pairs.append((first, second))
            judgement = judge(pairs, margin, last_look=len(pairs) == max_runs)
            if judgement.is_final:
                break
    names = []
    for setup, runs in zip(setups, zip(*pairs, strict=True), strict=True):
        if all(run.status == "crashed" for run in runs):
            raise all_crashed(setup.name, runs[-1])
        names += [run.name for run in runs if run.name][:1]
    notes = []
    if len(set(map(words, names))) > 1:
        notes.append(f"The reference's `{names[0]}` was compared with the candidate's `{names[1]}`.")
    notes += dict.fromkeys(run.note for pair in pairs for run in pair if run.note)
    reseeded = tuple(setup.name for setup in setups if setup.is_reseeded)
    labels = (hide(str(reference)), hide(str(candidate)))
    return Study(names[0], labels, tuple(pairs), judgement, (*notes, *runner.notes), reseeded)


def study_of_table(
    file: Path, metric: str | None, margin: float | None, reference: str | None = None, candidate: str | None = None
) -> Study:
    """Judge every run in a table, by the same method, so that rows may be added and the table judged again."""
    results = read_results(file, metric, reference, candidate)
    judgement = judge(results.pairs, margin)
    # A table may name its setups by their commands.
    labels, notes = (hide(results.names[0]), hide(results.names[1])), tuple(map(hide, results.notes))
    return Study(results.metric, labels, tuple(results.pairs), judgement, notes, from_table=True)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
