"""`samerun check`."""

# The defaults are frozen dataclasses, which are safe to share.
# ruff: noqa: B008

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun.cli.flags import CheckFlags, RunFlags, VerdictFlags, settings_from
from samerun.cli.output import Output
from samerun.cli.report_files import require_writable
from samerun.cli.sides import WHAT_TO_RUN, Revisions, Sides, Words


def check(
    *words: Words,
    sides: Sides = Sides(),
    revisions: Revisions = Revisions(),
    against: Annotated[
        Path | None, Parameter(group=WHAT_TO_RUN, help="Take this file from `samerun pin` as the reference.")
    ] = None,
    running: RunFlags = RunFlags(),
    judging: VerdictFlags = VerdictFlags(),
    extras: CheckFlags = CheckFlags(),
    output: Output = Output(),
) -> int:
    """Run a script on two setups, and name why they train differently.

    samerun check -n 4 train.py --batch-size {32/n}
    samerun check -n 4 -m package.train
    samerun check --reference "python a.py" --candidate "python b.py"
    samerun check --reference-rev main train.py
    samerun check --against recipe.pin train.py

    samerun's flags come before the script; all that follows is the script's.

    Exits 0 on "same", 1 on "different" or "unproven", and 2 if it could not run.
    """
    if against and revisions.are_given:
        raise SamerunError("--against checks the working tree against a pin, so it takes no revision.")
    if against:
        commands: tuple[object, object] = against, sides.against_a_pin(words)
    else:
        commands = sides.at_revisions(words) if revisions.are_given else sides.commands(words)
    settings = settings_from(running, judging, extras)
    output.require_writable()
    if settings.repro:
        require_writable("--repro", settings.repro)

    from samerun._driver import checking
    from samerun._driver.bisecting.revisions import check_revisions
    from samerun._driver.report.terminal import so_far
    from samerun.cli import interrupts
    from samerun.cli.progress import ProgressDisplay
    from samerun.cli.streams import write

    def show_early(result: Result) -> None:
        progress.clear()
        write(sys.stderr, so_far(result, sys.stderr))

    run: Callable[..., Result] = checking.check
    if revisions.are_given:
        run = partial(check_revisions, (revisions.reference_rev, revisions.candidate_rev))
    with interrupts.deferred() as interrupted:
        with ProgressDisplay() as progress:
            result = run(*commands, settings, progress, interrupted=interrupted, show_early=show_early)
        return output.deliver(result, settings)
