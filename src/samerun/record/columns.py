"""Columns of 32-bit digests, as text."""

import base64
import struct
from collections.abc import Sequence


def pack(digests: Sequence[int]) -> str:
    return base64.b64encode(struct.pack(f"<{len(digests)}I", *digests)).decode()


def unpack(column: str) -> tuple[int, ...]:
    raw = base64.b64decode(column, validate=True)
    return struct.unpack(f"<{len(raw) // 4}I", raw[: len(raw) // 4 * 4])
