"""`samerun demo`."""

import shutil
import sys

from samerun._core.findings import Result
from samerun.cli.output import show
from samerun.cli.streams import write


def demo() -> int:
    """Find, explain and cure a real fault in a small script that comes with samerun."""
    from samerun._driver.demo import run
    from samerun._driver.report.text import readable_width, wrap
    from samerun.cli.progress import ProgressDisplay

    with ProgressDisplay() as progress:

        def show_result(result: Result) -> None:
            progress.clear()
            show(result, sys.stdout)
            write(sys.stdout, "\n")

        def say(text: str) -> None:
            progress.clear()
            write(sys.stdout, "\n".join(wrap(text, readable_width(shutil.get_terminal_size().columns))) + "\n\n")

        run(show_result, say, progress)
    return 0
