"""`samerun report`."""

# The defaults are frozen dataclasses, which are safe to share.
# ruff: noqa: B008

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from samerun.cli.flags import VerdictFlags, settings_from
from samerun.cli.output import Output


def report(
    dir: Annotated[Path, Parameter(help="A record. With a second one, this is the reference.")],
    dir2: Annotated[Path | None, Parameter(help="The candidate's record.")] = None,
    /,
    *,
    judging: VerdictFlags = VerdictFlags(),
    output: Output = Output(),
) -> int:
    """Show the findings in one record, or in a reference and a candidate.

    Exits 0 with no error or warning, 1 with some, and 2 if it could not read them.
    """
    # A settings file may ask `check` for a patch; a record yields none.
    settings = replace(settings_from(judging), diff=False)
    output.require_writable()

    from samerun import checking

    return output.deliver(checking.report([dir] if dir2 is None else [dir, dir2], settings), settings)
