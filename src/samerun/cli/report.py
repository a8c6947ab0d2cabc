"""`samerun report`."""

# The defaults are frozen dataclasses, which are safe to share.
# ruff: noqa: B008

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from samerun._driver.settings import Settings
from samerun.cli.flags import VerdictFlags, chosen_by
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

    Exits 1 with an error or a warning, or if a run crashed or its record is not whole, and 2 if it could not read them.
    """
    chosen = chosen_by(judging)
    output.require_writable()

    from samerun._driver import checking

    result = checking.report([dir] if dir2 is None else [dir, dir2], Settings(**chosen))
    # Records alone never prove "same", so by default only those of a run that went wrong fail for lack of proof.
    has_gap = any(check.name == "record" for check in result.checks)
    return output.deliver(result, Settings(require_proof=chosen.get("require_proof", has_gap)))
