"""Text from files that people saved with any editor."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bs4 import UnicodeDammit


def decode(content: bytes) -> str:
    """The text of a file in UTF-8, in Windows' Western encoding, or in any that a byte-order mark announces."""
    return _read(content).unicode_markup or ""


def _read(content: bytes) -> "UnicodeDammit":
    from bs4 import UnicodeDammit

    # A fixed order, because statistical detectors misread short files. Latin-1 fits any bytes.
    return UnicodeDammit(content, user_encodings=["utf-8", "cp1252", "latin-1"])
