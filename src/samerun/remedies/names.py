"""How a measurement, which is made outside the script's process, names a tensor or a draw inside it."""

import zlib
from collections.abc import Sequence
from pathlib import Path


def tag(name: str, shape: Sequence[int]) -> int:
    """Short, since the options must fit into an environment variable."""
    return zlib.crc32(f"{name} {list(shape)}".encode())


def line(function: str, file: str, number: int) -> str:
    return f"`{function}` at {Path(file).name}:{number}"
