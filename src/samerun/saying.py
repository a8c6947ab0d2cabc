"""samerun's own messages beside a real job, which a full disk or a closed pipe must not cost."""

import contextlib
import os
import sys

from samerun.inert import inert


def say(text: str) -> None:
    """Print a line on standard error, or lose it."""
    with contextlib.suppress(Exception):
        sys.stderr.write(f"samerun: {inert(text)}\n")
    drop_unwritten()


def drop_unwritten() -> None:
    """Text that is stuck in the buffer would fail again as Python exits, and turn a success into status 120."""
    with contextlib.suppress(Exception):
        try:
            sys.stderr.flush()
        except OSError:
            _flush_to_nowhere(sys.stderr.fileno())


def _flush_to_nowhere(descriptor: int) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, real := os.dup(descriptor))
        stack.callback(os.close, nowhere := os.open(os.devnull, os.O_WRONLY))
        stack.callback(os.dup2, real, descriptor)
        os.dup2(nowhere, descriptor)
        sys.stderr.flush()
