"""The layout of a record file: a title line, a status line of fixed width, then checksummed frames.

The frames' payloads form one deflate stream of JSON lines, each `[event type, fields]`. A frame ends on a line,
so a file that was cut off reads up to its last whole frame.
"""

import struct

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
