"""`check --repro FILE`: runs the script for a wrong operator, and hands it over only if it fails as it should."""

import os
import subprocess
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.operators import FAILURE, SIGNATURE, Script
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.records.replayed import Replay, WrongOperator

_OPENING = f"# {SIGNATURE}".encode()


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
