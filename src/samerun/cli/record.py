"""`samerun record`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from samerun.cli.sides import Words, given_command


def record(
    *words: Words,
    output: Annotated[Path, Parameter(name=("--output", "-o"), help="The folder to write the record to.")],
) -> int:
    """Observe a run where it lives, such as on a cluster, for `samerun report`.

    samerun record -o DIR -- torchrun --nproc-per-node 8 train.py

    Exits as the command did.
    """
    command = given_command(words, "samerun record -o DIR -- python train.py")

    from samerun._driver import checking

    return checking.record(command, output)
