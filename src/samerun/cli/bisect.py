"""`samerun bisect`."""

# The defaults are frozen dataclasses, which are safe to share.
# ruff: noqa: B008

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from samerun._core.errors import SamerunError
from samerun.cli.flags import RunFlags, VerdictFlags, settings_from
from samerun.cli.output import Output, show
from samerun.cli.sides import WHAT_TO_RUN, Words, one_command
from samerun.cli.streams import write

if TYPE_CHECKING:
    from samerun._driver.bisecting.outcome import Bisection, Step

_EXAMPLE = "samerun bisect --good v1.0 --bad HEAD train.py"


@Parameter(name="*", group=WHAT_TO_RUN)
@dataclass(frozen=True)
class Range:
    good: Annotated[
        str | None, Parameter(help="The revision or release that trains as it should. It may be the newer one.")
    ] = None
    bad: Annotated[str | None, Parameter(help="The one that does not. Default: what you have now.")] = None
    package: Annotated[str | None, Parameter(help="Search this package's releases, and not git revisions.")] = None
    n: Annotated[int | None, Parameter(name="-n", help="Run the script on this many processes, on both sides.")] = None
    accept: Annotated[
        list[str] | None,
        Parameter(negative=(), help="Look past findings with this code. Repeat it, or use commas."),
    ] = None


def bisect(*words: Words, span: Range = Range(), running: RunFlags = RunFlags(), output: Output = Output()) -> int:
    """Find the commit or the release with which a script began to train differently.

    samerun bisect --good v1.0 --bad HEAD train.py --epochs 1
    samerun bisect --package transformers --good 5.13.0 --bad 5.15.0 python train.py

    It works in scratch checkouts and environments. After an interruption, the same command goes on where it was.

    Exits 0 if it found one, 1 if a range is left, and 2 if it could not run or the two ends do not differ.
    """
    if span.good is None:
        raise SamerunError(f"--good is missing. Put it before the script, as in `{_EXAMPLE}`.")
    command = one_command(words, span.n, _EXAMPLE, is_here=span.package is not None)
    settings = settings_from(running, VerdictFlags(accept=span.accept))
    output.require_writable()

    from samerun._driver.bisecting import bisection
    from samerun._driver.report import bisection as report
    from samerun._driver.report.text import one_line
    from samerun.cli.progress import ProgressDisplay

    def say(text: str) -> None:
        progress.clear()
        write(sys.stderr, f"samerun: {one_line(text)}\n")

    def checked(number: int, step: "Step") -> None:
        # Where the two ends do not differ, the error says all.
        if number > 1 or step.differs:
            say(f"check {number}{' (resumed)' * step.is_resumed}, {step.answer}: {report.describe(step)}")

    with ProgressDisplay() as progress:
        listener = bisection.Listener(progress, checked, say)
        found = bisection.bisect(command, span.good, span.bad, settings, listener, package=span.package)
    _deliver(found, output)
    return int(found.verdict != "found")


def _deliver(found: "Bisection", output: Output) -> None:
    from samerun._driver.report import bisection as report

    def page() -> str:
        from samerun._driver.report.html.result import to_html

        return to_html(report.with_conclusion(found))

    try:
        if output.format == "github":
            show(report.with_conclusion(found), sys.stdout, "github")
        else:
            is_plain = output.format == "terminal"
            write(sys.stdout, report.to_terminal(found, sys.stdout) if is_plain else report.to_markdown(found))
    finally:
        output.write(lambda: report.to_json(found), page)
