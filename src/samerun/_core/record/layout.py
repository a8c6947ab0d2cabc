"""The layout of a record file: a title line, a status line of fixed width, then checksummed frames.

The frames' payloads form one deflate stream of JSON lines, each `[event type, fields]`. A frame ends on a line,
so a file that was cut off reads up to its last whole frame.
"""

import base64
import struct
from collections.abc import Sequence

SUFFIX = ".samerun"
TITLE = b"samerun record, format "
STATUS_WIDTH = 256
# The payload's length and CRC-32.
FRAME = struct.Struct("<II")

# Of one file. The writer stops at these, and the reader refuses what lies beyond.
LARGEST_FILE = 256 * 2**20
LARGEST_CONTENT = 2**30
LONGEST_LINE = 64 * 2**20
MOST_EVENTS = 4_000_000


def pack(digests: Sequence[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(digests)}I", *digests)).decode()


def unpack(column: str) -> tuple[int, ...]:
    raw = base64.b64decode(column, validate=True)
    return struct.unpack(f"<{len(raw) // 4}I", raw[: len(raw) // 4 * 4])
