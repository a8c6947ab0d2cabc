"""Keep printed text from acting as a command to a CI runner."""

import contextlib
import os
import re
import sys

# GitHub obeys `::name` at the start of a line, however indented, and `##[name]` anywhere. Azure obeys `##vso[name]`.
_COMMAND = re.compile(r"(?<![^\r\n])[^\S\r\n]*:(?=:[A-Za-z])|#(?=#(?:vso)?\[)")


def inert(text: str) -> str:
    """`text`, with the first character of each such command spelled out."""
    return _COMMAND.sub(lambda match: f"{match[0][:-1]}\\x{ord(match[0][-1]):x}", text)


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
