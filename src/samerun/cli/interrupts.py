"""Signals that end a command."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def deferred() -> Iterator[threading.Event]:
    """The first signal only sets the event, and takes effect after the block. A second takes effect at once."""
    # A signal that is ignored, as under nohup, stays ignored.
    handlers = {number: handler for number in _ENDING if callable(handler := signal.getsignal(number))}
    event, received = threading.Event(), []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def note(number: int, frame: FrameType | None) -> None:
        received.append(number)
        event.set()
        restore()

    for number in handlers:
        signal.signal(number, note)
    try:
        yield event
    finally:
        restore()
        for first in received:
            signal.raise_signal(first)
