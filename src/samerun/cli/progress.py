"""Progress on standard error: one live line on a terminal, and a few plain lines anywhere else."""

import re
import sys
import time
from collections.abc import Callable
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from samerun._core.secrets import hide
from samerun._driver.report.text import one_line
from samerun.cli.streams import write

_SECONDS_BETWEEN_LINES = 30


class ProgressDisplay:
    """Call it with a line of text and the share done, or None where that is not known."""

    def __init__(self, stream: TextIO | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self._stream = stream or sys.stderr
        self._clock = clock
        self._live: Progress | None = None
        self._stages: set[str] = set()
        self._printed_at = clock()
        self._console = Console(file=self._stream)

    def __enter__(self) -> "ProgressDisplay":
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def __call__(self, text: str, share: float | None = None) -> None:
        line = one_line(hide(text))
        if self._console.is_interactive and self._stream.isatty():
            self._redraw(line, share)
        else:
            self._log(line, share)

    def clear(self) -> None:
        """Take the live line away, before printing anything else. The next call brings it back."""
        self._stages.clear()
        if self._live is not None:
            live, self._live = self._live, None
            live.stop()

    def _redraw(self, text: str, share: float | None) -> None:
        if self._live is None:
            self._live = Progress(
                SpinnerColumn("line"),
                TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
                BarColumn(bar_width=16),
                TimeElapsedColumn(),
                console=self._console,
                expand=True,
                transient=True,
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._live.add_task(text)
            self._live.start()
        task = self._live.tasks[0]
        # `update` cannot go back to an unknown total, and a full bar would stop the clock.
        task.total = None if share is None else 1
        self._live.update(task.id, description=text, completed=min(share or 0, 0.999))

    def _log(self, text: str, share: float | None) -> None:
        # A line that differs only in its numbers is the same stage, further on.
        stage = re.sub(r"\d[\d,.]*", "", text)
        if stage in self._stages and self._clock() - self._printed_at < _SECONDS_BETWEEN_LINES:
            return
        self._stages.add(stage)
        self._printed_at = self._clock()
        write(self._stream, f"samerun: {text}{f' ({share:.0%})' if share else ''}\n")
