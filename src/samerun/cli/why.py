"""`samerun why`."""

# The defaults are frozen dataclasses, which are safe to share.
# ruff: noqa: B008

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from samerun._driver.settings import load_settings
from samerun.cli.sides import Sides, Words
from samerun.cli.streams import write
from samerun.cli.trials import MetricFlags, StudyFlags, StudyOutput, TrialFlags, exit_code


@Parameter(name="*", group=Group("The check", sort_key=2.5))
@dataclass(frozen=True)
class DiagnosisFlags:
    max_samples: Annotated[
        int, Parameter(help="Stop its runs after this many samples. Default: 0, no limit, which a schedule needs.")
    ] = 0
    timeout: Annotated[float | None, Parameter(help="Seconds without progress before a side counts as hung.")] = None
    replay: Annotated[
        bool | None, Parameter(negative="--no-replay", help="Replay the first steps, which finds more causes.")
    ] = None


def why(
    *words: Words,
    sides: Sides = Sides(),
    reading: MetricFlags = MetricFlags(),
    judging: StudyFlags = StudyFlags(),
    diagnosing: DiagnosisFlags = DiagnosisFlags(),
    running: TrialFlags = TrialFlags(),
    output: StudyOutput = StudyOutput(),
) -> int:
    """Measure how much of the gap between two setups each cause explains.

    samerun why -n 4 --metric accuracy train.py

    It runs a check, says how many runs the study will take, and then undoes each cause in turn on paired seeds. Finished runs are stored, and shared with `samerun trials`.

    Exits 0 if the gap is within the margin, 1 if it is real or undecided, and 2 if it could not run.
    """  # noqa: E501
    output.require_writable()
    settings = load_settings(Path.cwd(), require_proof=judging.require_proof, **asdict(diagnosing))
    setups, metric = running.setups(sides, words), reading.chosen()

    from samerun._driver.launch import Launcher
    from samerun._driver.report import why as report
    from samerun._driver.report.why_wording import cost
    from samerun._driver.trials.curves import align
    from samerun._driver.trials.study import require_valid_limits
    from samerun._driver.why.causes import diagnose
    from samerun._driver.why.explaining import Plan, explain
    from samerun.cli.progress import ProgressDisplay

    require_valid_limits(judging.margin, judging.max_runs)
    with ProgressDisplay() as progress, running.runner(metric, setups) as runner:
        with Launcher() as launcher:
            plan = Plan(diagnose(*setups, settings, launcher, progress))
        progress.clear()
        write(sys.stderr, f"samerun: {cost(plan, judging.max_runs)}\n")
        explanation = explain(plan, runner, judging.margin, judging.max_runs, progress)
    curves = align(explanation.study.pairs, reading.samples_per_step)

    def page() -> str:
        from samerun._driver.report.why_page import to_html

        return to_html(explanation, curves)

    try:
        is_plain = output.format == "terminal"
        write(sys.stdout, report.to_terminal(explanation, sys.stdout) if is_plain else report.to_markdown(explanation))
    finally:
        output.write(lambda: report.to_json(explanation, curves), page)
    return exit_code(explanation.study, settings)
