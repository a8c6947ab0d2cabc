"""Draw the mutants of a seed, keep those that matter, and have samerun check each."""

import itertools
import random
import shlex
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mutation.mutating import Mutation, mutations
from mutation.truth import COUNTING, PROCESSES, Truth

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._driver import checking
from samerun._driver.launch import Launcher, script_command
from samerun._driver.report.terminal import to_text
from samerun._driver.settings import Settings

SCRIPTS = {file.stem: file.read_text() for file in sorted(Path(__file__).with_name("scripts").glob("*.py"))}


@dataclass(frozen=True)
class Mutant:
    """`number` is its place among all that the seed draws, whether they count or not."""

    number: int
    script: str
    mutation: Mutation
    form: str

    @property
    def source(self) -> str:
        return self.mutation.applied(SCRIPTS[self.script])

    def files(self) -> list[tuple[str, str]]:
        """The name and source of the reference's script, and of the candidate's."""
        original = SCRIPTS[self.script]
        if self.form == "guard":
            return [("train.py", self.mutation.guarded(original))] * 2
        if self.form == "folder":
            return [("before/train.py", original), ("after/train.py", self.source)]
        return [("train.py", original), ("train_changed.py", self.source)]


@dataclass(frozen=True)
class Score:
    """`verdict` is "error" where samerun gave none. `alarms` are codes with their lines."""

    verdict: str
    alarms: list[tuple[str, int | None]]
    reason: str
    seconds: float
    report: str

    @property
    def named(self) -> bool:
        return any(code != "step-mismatch" for code, _ in self.alarms)


def drawn(seed: int) -> Iterator[Mutant]:
    """From each script in turn."""
    streams = [zip(itertools.repeat(name), mutations(source, f"{seed} {name}")) for name, source in SCRIPTS.items()]
    for number, entry in enumerate(itertools.chain.from_iterable(itertools.zip_longest(*streams))):
        if entry:
            script, mutation = entry
            forms = ["file", "folder", *(["guard"] if mutation.can_be_guarded(SCRIPTS[script]) else [])]
            yield Mutant(number, script, mutation, random.Random(f"{seed} {number}").choice(forms))


def with_effects(
    mutants: Iterable[Mutant], truth: Truth, count: int, each: Callable = map
) -> Iterator[tuple[Mutant, str]]:
    """Mutants and their effects, until `count` of them count. `each` is a `map`, which may be parallel."""
    mutants = iter(mutants)
    while batch := list(itertools.islice(mutants, count)):
        effects = each(lambda mutant: truth.effect(SCRIPTS[mutant.script], mutant.source), batch)
        for mutant, effect in zip(batch, effects, strict=True):
            count -= effect in COUNTING
            yield mutant, effect


def score_original(script: str, folder: Path, launcher: Launcher, pin: Path | None = None) -> Score:
    return score([("train.py", SCRIPTS[script])] * 2, folder, launcher, pin)


def pinned(script: str, processes: int, folder: Path, launcher: Launcher) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(SCRIPTS[script])
    checking.pin(
        script_command([str(folder / "train.py")], processes), folder / "train.pin", Settings(), None, launcher
    )
    return folder / "train.pin"


def score(files: Sequence[tuple[str, str]], folder: Path, launcher: Launcher, pin: Path | None = None) -> Score:
    """Checks the first file on one process, or `pin`, against the second on two. They and the report go in `folder`."""
    for name, source in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    (reference, _), (candidate, _) = files
    (folder / "rerun.sh").write_text(_rerun_command(reference, candidate, pin))
    commands = script_command([str(folder / reference)], 1), script_command([str(folder / candidate)], PROCESSES)
    began = time.monotonic()
    try:
        result = checking.check(pin or commands[0], commands[1], Settings(), launcher=launcher)
    except SamerunError as error:
        scored = Score("error", [], str(error).partition("\n")[0], time.monotonic() - began, f"{error}\n")
    except Exception as error:
        # One crash of samerun's own should not cost the rest of a long run.
        scored = Score("error", [], repr(error), time.monotonic() - began, traceback.format_exc())
    else:
        alarms = [
            (finding.code, finding.location and finding.location.line)
            for finding in result.findings
            if finding.severity != "note"
        ]
        reason = _doubts(result) if result.verdict == "unproven" else ""
        scored = Score(result.verdict, alarms, reason, time.monotonic() - began, to_text(result, width=120))
    (folder / "report.txt").write_text(scored.report)
    return scored


def _doubts(result: Result) -> str:
    parts = [f"{part.part}: {part.reason}" for part in getattr(result, "coverage", ()) if part.status == "unverified"]
    checks = [f"{check.name}: {check.reason}" for check in result.checks if check.status != "passed" and check.reason]
    return "; ".join(parts or checks)


def _rerun_command(reference: str, candidate: str, pin: Path | None) -> str:
    if pin:
        return shlex.join(["samerun", "check", "--against", str(pin), "-n", str(PROCESSES), candidate]) + "\n"
    if reference == candidate:
        return f"samerun check -n {PROCESSES} {reference}\n"
    # As -n does: without the variable, Accelerate and Trainer let each CPU process train alone.
    launch = "ACCELERATE_USE_CPU=true torchrun --standalone --nproc-per-node"
    sides = ["--reference", f"{launch} 1 {reference}", "--candidate", f"{launch} {PROCESSES} {candidate}"]
    return shlex.join(["samerun", "check", *sides]) + "\n"
