"""The `samerun` command. It reads arguments and shows results; the work is done elsewhere."""

import io
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

from samerun._core.errors import SamerunError

_COULD_NOT_RUN = 2
_SIGNAL_BASE = 128


class _Terminated(KeyboardInterrupt):
    """A signal that unwinds like Ctrl-C, so that the same code stops the runs and removes their scratch files."""

    def __init__(self, number: int) -> None:
        self.number = number


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. 1 always means a finding, so no failure of ours returns it."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A signal that is ignored, as under nohup, stays ignored.
    caught = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in caught:
            signal.signal(number, _terminate)
        from samerun.cli.app import dispatch

        if arguments is None:
            from samerun._driver.launch.attached import claim_process

            claim_process()
        return dispatch(sys.argv[1:] if arguments is None else arguments)
    except KeyboardInterrupt as interrupt:
        _complain("interrupted")
        return _SIGNAL_BASE + (interrupt.number if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except SamerunError as error:
        _complain(f"error: {error}")
        return _COULD_NOT_RUN
    except SystemExit as leaving:
        # A library's own exit, such as rich's when the reader of --help leaves early.
        if isinstance(leaving.code, str):
            _complain(f"error: {leaving.code}")
        return _COULD_NOT_RUN if leaving.code else 0
    except Exception:
        _complain(f"internal error. Please report it, with this traceback:\n{traceback.format_exc().rstrip()}")
        return _COULD_NOT_RUN
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated(number)


def _complain(message: str) -> None:
    from samerun._core.secrets import hide
    from samerun._driver.report.text import visible
    from samerun.cli.streams import write

    write(sys.stderr, f"samerun: {visible(hide(message))}\n")
