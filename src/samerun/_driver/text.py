"""Text: from files that people saved with any editor, and for people to read."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bs4 import UnicodeDammit


def decode(content: bytes) -> str:
    """The text of a file in UTF-8, in Windows' Western encoding, or in any that a byte-order mark announces."""
    return _read(content).unicode_markup or ""


def rewrite(content: bytes, change: Callable[[str], str]) -> bytes:
    """`content` with its text changed, in the encoding and with the byte-order mark that it had."""
    read = _read(content)
    mark = content[: len(content) - len(read.markup)]
    return mark + change(read.unicode_markup or "").encode(read.original_encoding or "utf-8")


def _read(content: bytes) -> "UnicodeDammit":
    from bs4 import UnicodeDammit

    # A fixed order, because statistical detectors misread short files. Latin-1 fits any bytes.
    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"])


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + ('es' if noun.endswith('s') else 's')}"
