"""`samerun trials`."""

# The defaults are frozen dataclasses, which are safe to share.
# ruff: noqa: B008

import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Group, Parameter

from samerun._core.errors import SamerunError
from samerun._driver.settings import Settings, load_settings
from samerun.cli.output import Files
from samerun.cli.sides import Sides, Words
from samerun.cli.streams import write

if TYPE_CHECKING:
    from samerun._driver.trials.curves import Curves
    from samerun._driver.trials.metrics import Metric
    from samerun._driver.trials.runner import Runner
    from samerun._driver.trials.setups import Setup
    from samerun._driver.trials.study import Study


@Parameter(name="*", group=Group("The metric", sort_key=1))
@dataclass(frozen=True)
class MetricFlags:
    metric: Annotated[str | None, Parameter(help="Its name as printed or logged, or the end of that name.")] = None
    take: Annotated[
        Literal["last", "best", "max", "min", "mean"],
        Parameter(help="Which of a run's values counts. Default: last."),
    ] = "last"
    metric_regex: Annotated[str | None, Parameter(help="A pattern whose first group captures the value.")] = None
    metric_file: Annotated[str | None, Parameter(help="Read it from this file or glob, and nowhere else.")] = None
    samples_per_step: Annotated[
        tuple[int, int] | None,
        Parameter(help="The reference's and the candidate's global batch, to draw curves against samples seen."),
    ] = None

    def chosen(self) -> "Metric":
        from samerun._driver.trials.metrics import Metric

        if self.metric is None and self.metric_regex is None:
            raise SamerunError("which metric? Give its name, as in `--metric accuracy`, before the script.")
        if self.samples_per_step and min(self.samples_per_step) < 1:
            raise SamerunError("--samples-per-step takes two numbers of 1 or more.")
        return Metric("metric" if self.metric is None else self.metric, self.take, self.metric_regex, self.metric_file)


@Parameter(name="*", group=Group("Verdict", sort_key=2))
@dataclass(frozen=True)
class StudyFlags:
    margin: Annotated[
        float | None, Parameter(help='The largest gap that does not matter, which "equivalent" needs.')
    ] = None
    max_runs: Annotated[int, Parameter(help="Give up after this many seeds per side. Default: 20.")] = 20
    require_proof: Annotated[
        bool | None, Parameter(negative="--no-require-proof", help='Whether "undecided" exits 1. Default: yes.')
    ] = None


@Parameter(name="*", group=Group("How to run it", sort_key=3))
@dataclass(frozen=True)
class TrialFlags:
    on: Annotated[Literal["local", "ray", "slurm"], Parameter(help="Where to run. Default: local.")] = "local"
    jobs: Annotated[int | None, Parameter(help="How many runs go on at once.")] = None
    cores: Annotated[int | None, Parameter(help="CPU cores for each run.")] = None
    gpus: Annotated[int | None, Parameter(help="GPUs for each run.")] = None
    slurm: Annotated[list[str] | None, Parameter(help="An option for submitit, as NAME=VALUE. Repeat it.")] = None
    max_seconds: Annotated[float | None, Parameter(help="Stop a run after this long, and count it as crashed.")] = None
    store: Annotated[Path | None, Parameter(help="The folder that keeps the runs. Default: .samerun/trials.")] = None
    retry_failed: Annotated[bool, Parameter(help="Make stored runs that crashed again.")] = False
    reuse_anyway: Annotated[bool, Parameter(help="Use stored runs although a file or variable has changed.")] = False
    reseed: Annotated[bool, Parameter(help="Move the script's own seeds, although the command has {seed}.")] = False
    in_place: Annotated[bool, Parameter(help="Let runs write where they like, not into a folder each.")] = False
    warm: Annotated[bool, Parameter(help="Import torch once, not in every run. For short runs.")] = False
    templates: Annotated[
        list[Path] | None,
        Parameter(name="--template", help="Expand the placeholders in a copy of this file, which the script reads."),
    ] = None

    def setups(self, sides: Sides, words: Sequence[str]) -> tuple["Setup", "Setup"]:
        sides.commands(words, seed=1)
        from samerun._driver.trials.setups import Setup

        templates = load_settings(Path.cwd(), templates=self.templates).templates
        if templates and self.in_place:
            raise SamerunError("--template needs each run's own view of the files, which --in-place turns off.")
        return (
            Setup("reference", lambda seed: sides.commands(words, seed)[0], reseed=self.reseed, templates=templates),
            Setup("candidate", lambda seed: sides.commands(words, seed)[1], reseed=self.reseed, templates=templates),
        )

    def runner(self, metric: "Metric", setups: Sequence["Setup"]) -> "Runner":
        from samerun._driver.trials.executors import make_executor
        from samerun._driver.trials.runner import Runner, RunOptions
        from samerun._driver.trials.store import DEFAULT_FOLDER

        if malformed := [option for option in self.slurm or () if "=" not in option]:
            raise SamerunError(f"--slurm takes NAME=VALUE, as in `partition=gpu`, not {malformed[0]!r}.")
        if self.max_seconds is not None and not 0 < self.max_seconds < float("inf"):
            raise SamerunError(f"--max-seconds must be a number above 0, not {self.max_seconds}.")
        slurm = [(name, value) for name, _, value in (option.partition("=") for option in self.slurm or ())]
        # Runs that write in place would write over each other.
        jobs = 1 if self.jobs is None and self.in_place else self.jobs
        executor = make_executor(
            setups, self.on, jobs=jobs, cores=self.cores, gpus=self.gpus, warm=self.warm, slurm=slurm
        )
        store = self.store or DEFAULT_FOLDER
        options = RunOptions(store, not self.in_place, self.max_seconds, self.retry_failed, self.reuse_anyway)
        return Runner(metric, executor, options)


@Parameter(name="*", group=Group("Output", sort_key=4))
@dataclass(frozen=True)
class StudyOutput(Files):
    format: Annotated[Literal["terminal", "markdown"], Parameter(help="How to print the report.")] = "terminal"

    def deliver(self, study: "Study", curves: "Curves | None") -> None:
        from samerun._driver.report.study import to_json, to_markdown, to_terminal

        def page() -> str:
            from samerun._driver.report.study_page import to_html

            return to_html(study, curves)

        try:
            write(sys.stdout, to_terminal(study, sys.stdout) if self.format == "terminal" else to_markdown(study))
        finally:
            self.write(lambda: to_json(study, curves), page)


def trials(
    *words: Words,
    sides: Sides = Sides(),
    results: Annotated[
        Path | None,
        Parameter(help="Run nothing, and judge this table, which has the columns setup, seed and the metric."),
    ] = None,
    reading: MetricFlags = MetricFlags(),
    judging: StudyFlags = StudyFlags(),
    running: TrialFlags = TrialFlags(),
    output: StudyOutput = StudyOutput(),
) -> int:
    """Run paired seeds on two setups until it is known whether their gap is real.

    samerun trials -n 4 --metric accuracy train.py --batch-size {32/n}
    samerun trials --reference "./a {seed}" --candidate "./b {seed}" --metric f1
    samerun trials --results runs.csv --metric accuracy --margin 0.01

    {seed} is a trial's seed. A script that does not take one is reseeded from inside. Finished runs are stored, so the same command goes on where it stopped.

    Exits 0 if the gap is within the margin, 1 if it is real or undecided, and 2 if it could not run.
    """  # noqa: E501
    from samerun._driver.trials.curves import align

    output.require_writable()
    settings = load_settings(Path.cwd(), require_proof=judging.require_proof)
    if results is not None:
        _refuse_running_flags(words, sides, reading, judging, running)
        from samerun._driver.trials.study import study_of_table

        study = study_of_table(results, reading.metric, judging.margin, sides.reference, sides.candidate)
    else:
        setups, metric = running.setups(sides, words), reading.chosen()
        from samerun._driver.trials.study import run_study
        from samerun.cli.progress import ProgressDisplay

        with ProgressDisplay() as progress, running.runner(metric, setups) as runner:
            study = run_study(*setups, runner, judging.margin, judging.max_runs, progress)
    output.deliver(study, align(study.pairs, reading.samples_per_step))
    return exit_code(study, settings)


def exit_code(study: "Study", settings: Settings) -> int:
    verdict = study.judgement.verdict
    return int(verdict == "different" or (verdict == "undecided" and settings.require_proof))


def _refuse_running_flags(words: Sequence[str], *groups: Sides | MetricFlags | StudyFlags | TrialFlags) -> None:
    allowed = ("reference", "candidate", "metric", "margin", "require_proof")
    given = [
        {"n": "-n", "templates": "--template"}.get(field.name, "--" + field.name.replace("_", "-"))
        for group in groups
        for field in fields(group)
        if field.name not in allowed and getattr(group, field.name) != field.default
    ]
    if given or words:
        raise SamerunError(
            f"--results judges runs that were already made, so it does not go with {[*given, *words][0]}."
        )
