"""Write to standard output and error."""

import errno
import os
from typing import TextIO

from samerun._core.errors import SamerunError
from samerun._core.messages import inert


def write(stream: TextIO, text: str | bytes) -> None:
    """Write now. A reader that has left, as `head` does, changes neither the files written nor the exit code.

    Only bytes go out as they are: no text can give a command to a CI runner.
    """
    try:
        if isinstance(text, bytes):
            stream.buffer.write(text)
        else:
            stream.write(inert(text))
        stream.flush()
    except OSError as error:
        # Python would flush again on exit, fail, and replace our exit code.
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, stream.fileno())
        os.close(null)
        if error.errno not in (errno.EPIPE, errno.EIO) and stream.fileno() == 1:
            raise SamerunError(f"cannot write to standard output: {error.strerror}.") from None
