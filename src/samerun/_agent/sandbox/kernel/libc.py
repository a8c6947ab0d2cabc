"""System calls that `os` lacks."""

import ctypes
import os

_LIBRARY = ctypes.CDLL(None, use_errno=True)

Argument = int | str | bytes | None


def call(name: str, *arguments: Argument) -> int:
    # Variadic functions read whole registers, of which a plain int fills only half.
    converted = [
        ctypes.c_long(a) if isinstance(a, int) else os.fsencode(a) if isinstance(a, str) else a for a in arguments
    ]
    result: int = getattr(_LIBRARY, name)(*converted)
    if result == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result
