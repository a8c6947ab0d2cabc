"""Finds, cures and proves a real fault in a script that comes with samerun."""

from collections.abc import Callable
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._driver import checking
from samerun._driver.launch import Launcher, script_command
from samerun._driver.launch.workspace import Progress
from samerun._driver.settings import Settings

SCRIPT = Path(__file__).parents[1] / "_demo" / "train.py"
_PROCESSES = 2


def run(show: Callable[[Result], None], say: Callable[[str], None], progress: Progress | None = None) -> None:
    reference, candidate = (script_command([str(SCRIPT)], count) for count in (1, _PROCESSES))
    with Launcher() as launcher:
        say(
            f"1. Find. A small script trains a classifier with DistributedDataParallel. Nothing crashes, and its loss "
            f"falls. Does it train the same way on {_PROCESSES} processes as on 1?"
        )
        say(f"$ samerun check -n {_PROCESSES} --no-replay train.py")
        found = checking.check(reference, candidate, Settings(replay=False), progress, launcher)
        show(found)
        _require("shared-noise" in [finding.code for finding in found.findings], "find the shared dropout masks")
        say(
            "2. Cure and prove. The script stays as it is. The remedy gives each sample a dropout mask of its own, "
            "whichever rank it is on, and the replay then compares the gradients with dropout on."
        )
        say(f"$ samerun check --fix -n {_PROCESSES} train.py")
        cured = checking.check(reference, candidate, Settings(fix=True), progress, launcher)
        show(cured)
        _require(cured.verdict == "same", "prove the cured runs equal")
    say(
        "Now your own script: `samerun check -n 2 train.py` finds its faults, and "
        "`samerun run --fix -- torchrun --nproc-per-node 8 train.py` trains it cured."
    )


def _require(holds: bool, aim: str) -> None:
    if not holds:
        raise SamerunError(f"The demo did not {aim} on this machine. The report above says why.")
