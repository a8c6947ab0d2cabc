"""`samerun demo`."""

import shutil
import sys

from samerun.cli.output import show
from samerun.cli.streams import write
from samerun.findings import Result


def demo() -> int:
    """Find, explain and cure a real fault in a small script that comes with samerun."""
    from samerun.cli.progress import ProgressDisplay
    from samerun.demo import run
    from samerun.report.text import readable_width, wrap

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
