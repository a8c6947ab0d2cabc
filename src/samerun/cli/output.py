"""Where a result goes: the screen, the files that were asked for, and the exit code."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TextIO

from cyclopts import Group, Parameter

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._driver.settings import Settings
from samerun.cli.report_files import require_replaceable, write_report
from samerun.cli.streams import write

Format = Literal["terminal", "markdown", "github"]

_GROUP = Group("Output", sort_key=4)


@Parameter(name="*", group=_GROUP)
@dataclass(frozen=True)
class Files:
    json: Annotated[Path | None, Parameter(help="Write the result to this file as JSON.")] = None
    html: Annotated[Path | None, Parameter(help="Write the result to this file as one page, with pictures.")] = None

    def require_writable(self) -> None:
        """Call this before the run, so that a long run is not lost to a mistyped path."""
        for flag, path in (("--json", self.json), ("--html", self.html)):
            if path is None:
                continue
            if path.suffix == ".py":
                raise SamerunError(f"{flag} takes the name of a file to write, and {path} looks like your script.")
            require_replaceable(flag, path)
        if self.json and self.html and self.json.resolve() == self.html.resolve():
            raise SamerunError(f"--json and --html both name {self.json}. Give each its own file.")

    def write(self, as_json: Callable[[], str], as_html: Callable[[], str]) -> None:
        for path, render in ((self.json, as_json), (self.html, as_html)):
            if path is not None:
                write_report(path, render())


@Parameter(name="*", group=_GROUP)
@dataclass(frozen=True)
class Output(Files):
    format: Annotated[
        Format, Parameter(help="How to print the report: markdown is for an issue, github for annotations in CI.")
    ] = "terminal"

    def deliver(self, result: Result, settings: Settings) -> int:
        """Print the report, write the files, and return the exit code."""
        fails = result.verdict == "different" or (result.verdict == "unproven" and settings.require_proof)
        try:
            show(result, sys.stderr if settings.diff else sys.stdout, self.format, fails=fails)
            if settings.diff and result.patch:
                # As bytes: `git apply` needs the file's own line endings and encoding.
                write(sys.stdout, result.patch.encode(errors="surrogateescape"))
        finally:
            self.write(lambda: _json(result), lambda: _html(result))
        return int(fails)


def show(result: Result, stream: TextIO, format: Format = "terminal", *, fails: bool = False) -> None:
    from samerun._driver.report.github import to_github
    from samerun._driver.report.markdown import to_markdown
    from samerun._driver.report.terminal import to_terminal

    if format == "terminal":
        write(stream, to_terminal(result, stream))
    elif format == "markdown":
        write(stream, to_markdown(result))
    else:
        write(stream, to_github(result, fails=fails).encode())


def _json(result: Result) -> str:
    from samerun._driver.report.json import to_json

    return to_json(result)


def _html(result: Result) -> str:
    from samerun._driver.report.html.result import to_html

    return to_html(result)
