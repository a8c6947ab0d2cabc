"""What a check asks about devices: the wrong operator and its `--repro` script, `--precision`, and notices."""

import functools
import json
import os
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.jobs import Arithmetic, Job
from samerun._core.operators import FAILURE, SIGNATURE, Script
from samerun._driver.checking.observing import Side
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pairing.plan import Unproven
from samerun._driver.records.replayed import Emulated, Replay, WrongOperator
from samerun._driver.records.run import Runs
from samerun._driver.replay.experiment import Experiment
from samerun._driver.replay.operator_search import search
from samerun._driver.settings import Settings

_DEVICE_WORD = re.compile(r"(?:--(?:use[-_])?|.*=)?(?:accel|cuda|gpu|mps|tpu|xla|xpu)(?::\d+)?", re.IGNORECASE)

_OPENING = f"# {SIGNATURE}".encode()


def follow_ups(settings: Settings, runs: Runs, explained: bool) -> list[Callable[[Experiment, Replay], None]]:
    passes = [] if explained else [functools.partial(search, runs)]
    return [*passes, functools.partial(measure, settings.precision)] if settings.precision else [*passes]


def fallbacks(reference: Side, candidate: Side) -> list[str]:
    """Many scripts quietly take the CPU where their device is missing, and would then be compared with themselves."""
    notices = []
    for side, other in ((reference, candidate), (candidate, reference)):
        words = [word for word in side.setup.command.argv if word not in other.setup.command.argv]
        word = next(filter(_DEVICE_WORD.fullmatch, words), None)
        if word and side.run.device == "cpu" and not side.setup.gpus:
            notices.append(
                f"The {side.setup.name} was given `{word}` but trained on the CPU, so no device was checked."
            )
    return notices


def finish(workspace: Workspace, candidate: Setup, replay: Replay) -> list[str]:
    """Answers `--precision` and `--repro`, however the replay ended. Gives notices for the report."""
    settings = workspace.settings
    if settings.precision:
        note_if_missing(settings.precision, replay)
    return [export(workspace, candidate, replay, settings.repro)] if settings.repro else []


def measure(arithmetic: Arithmetic, experiment: Experiment, found: Replay) -> None:
    """Adds the outcome to `found.extra`. The reference is used, so that nothing but the arithmetic changes."""
    file = experiment.workspace.new_folder("precision") / "tally.json"
    job = Job(arithmetic=arithmetic, precision_tally=str(file))
    emulated = found.extra["low-precision"] = Emulated(arithmetic)
    try:
        steps = experiment.again("reference", job, f"emulating {arithmetic}", experiment.plan.fewest - 1)
    except Unproven as obstacle:
        emulated.obstacle = str(obstacle)
        return
    tally = json.loads(file.read_text())
    if not tally["products"]:
        emulated.obstacle = "the reference computed no matrix product or convolution in float32 on the CPU"
        return
    emulated.steps, emulated.products = steps, tally["products"]
    emulated.updates = {name: (moved, lost) for name, (moved, lost) in tally["updates"].items() if moved}


def note_if_missing(arithmetic: str, replay: Replay) -> None:
    replay.extra.setdefault("low-precision", Emulated(arithmetic, f"the replay was skipped ({replay.reason})"))


def require_replaceable(path: Path) -> None:
    """A slip, such as naming the training script, must not cost a file."""
    try:
        with path.open("rb") as file:
            opening = file.read(len(_OPENING))
    except FileNotFoundError:
        return
    except OSError as error:
        raise SamerunError(f"Cannot use {path} for --repro: {error.strerror}.") from error
    if opening and opening != _OPENING:
        raise SamerunError(f"{path} exists, and samerun did not write it. Give --repro another file.")


def export(workspace: Workspace, candidate: Setup, replay: Replay, path: Path) -> str:
    """Says what was written, or why nothing was."""
    wrong: WrongOperator | None = replay.extra.get("op-mismatch")
    if wrong is None or (script := wrong.suspect.script) is None:
        return f"No script was written to {path}, since no single operator was found to be wrong on the candidate."
    workspace.progress("running the exported script", None)
    if obstacle := _obstacle(workspace, candidate, script):
        return f"No script was written to {path}: by itself, the call of {wrong.suspect.operator} {obstacle}."
    try:
        path.write_text(script.source, encoding="utf-8")
    except OSError as error:
        return f"No script was written to {path}: {error.strerror}."
    inputs = (
        "It holds values from your data or weights, since made-up ones do not fail: read it before you share it."
        if script.holds_data
        else "Its inputs are made up."
    )
    lines = len(script.source.splitlines())
    return f"Wrote {path} ({lines} lines). Run by itself, it fails on {wrong.suspect.device}. {inputs}"


def _obstacle(workspace: Workspace, candidate: Setup, script: Script) -> str | None:
    folder = workspace.new_folder("repro")
    (folder / "repro.py").write_text(script.source, encoding="utf-8")
    try:
        ran = subprocess.run(
            [script.interpreter, "repro.py"],
            cwd=folder,
            env={**os.environ, **candidate.command.env, **script.variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=workspace.settings.timeout,
        )
    except subprocess.TimeoutExpired:
        return "did not end within --timeout"
    errors = [line for line in ran.stderr.splitlines() if "Error" in line.partition(":")[0]]
    if any(line.startswith("AssertionError") and line.endswith(FAILURE) for line in errors):
        return None
    if not ran.returncode:
        return "gives the right result"
    return f"fails in another way ({errors[-1][:200] if errors else f'status {ran.returncode}'})"
