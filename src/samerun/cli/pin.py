"""`samerun pin`."""

# The defaults are frozen dataclasses, which are safe to share.
# ruff: noqa: B008

import shlex
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from samerun._core.errors import SamerunError
from samerun._core.messages import inert
from samerun._core.secrets import Secrets
from samerun.cli.flags import RunFlags, VerdictFlags, settings_from
from samerun.cli.output import Output
from samerun.cli.sides import WHAT_TO_RUN, Words, one_command
from samerun.cli.streams import write


def pin(
    *words: Words,
    output: Annotated[Path, Parameter(name=("--output", "-o"), group=WHAT_TO_RUN, help="The file to write.")],
    n: Annotated[
        int | None, Parameter(name="-n", group=WHAT_TO_RUN, help="Run the script on this many processes.")
    ] = None,
    running: RunFlags = RunFlags(),
    judging: VerdictFlags = VerdictFlags(),
) -> int:
    """Keep how a recipe trains in a small file, for `samerun check --against`.

    samerun pin -o recipe.pin train.py --epochs 2
    samerun pin -o recipe.pin -- torchrun --nproc-per-node 2 train.py

    It ends by checking the command against the new pin, and exits as that check does.
    """
    command = one_command(words, n, "samerun pin -o recipe.pin train.py")
    if running.replay is False:
        raise SamerunError("a pin is made from the replay, so it does not go with --no-replay.")
    settings = settings_from(running, judging)

    from samerun._driver import checking
    from samerun.cli.progress import ProgressDisplay

    with ProgressDisplay() as progress:
        result = checking.pin(command, output, settings, progress)
    exit_code = Output().deliver(result, settings)
    again = ["samerun", "check", "--against", str(output), *(["-n", str(n)] if n else []), *words]
    advice = "Commit it, and check with" if result.verdict == "same" else "Expect the report above from"
    said = f"\nWrote {output} ({output.stat().st_size / 1000:.0f} kB). {advice}:\n  {shlex.join(again)}\n"
    write(sys.stdout, inert(Secrets([str(command)]).hide(said)))
    return exit_code
