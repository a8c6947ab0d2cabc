"""`samerun run`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from samerun._core.errors import SamerunError
from samerun.cli.sides import Words, given_command


def run(
    *words: Words,
    fix: Annotated[bool, Parameter(help="Apply the remedies. Required, since they change how the run trains.")] = False,
    like: Annotated[Path | None, Parameter(help="A record of the reference, whose schedule to restore.")] = None,
) -> int:
    """Run the whole training with the remedies applied, and no edit.

    samerun run --fix -- torchrun --nproc-per-node 8 train.py

    Exits as the command did.
    """
    if not fix:
        raise SamerunError("`run` changes how the command trains, so it needs --fix. To only observe, use `record`.")
    command = given_command(words, "samerun run --fix -- python train.py")

    from samerun._driver import checking

    return checking.run_fixed(command, like)
