"""Keep printed text from acting as a command to a CI runner."""

import re

# GitHub obeys `::name` at the start of a line, however indented, and `##[name]` anywhere. Azure obeys `##vso[name]`.
_COMMAND = re.compile(r"(?<![^\r\n])[^\S\r\n]*:(?=:[A-Za-z])|#(?=#(?:vso)?\[)")


def inert(text: str) -> str:
    """`text`, with the first character of each such command spelled out."""
    return _COMMAND.sub(lambda match: f"{match[0][:-1]}\\x{ord(match[0][-1]):x}", text)
