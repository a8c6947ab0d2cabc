"""The rules' docstrings, fitted to a terminal."""

import inspect
import re
from collections.abc import Mapping

from samerun._driver.report.text import readable_width, wrap

# A line such as "Usual cause: ..." or "- item" starts something new. Any other goes on from the line above.
_SOFT_BREAK = re.compile(r"(?<=\S)\n(?=\S)(?![A-Z][\w ]{1,24}:\s|[-*] )")


def listed(explanations: Mapping[str, str], width: int) -> str:
    column = max(map(len, explanations), default=0) + 2
    lines = []
    for code, text in explanations.items():
        summary = wrap(text.strip().partition("\n")[0], readable_width(width) - column)
        lines.append(code.ljust(column) + ("\n" + " " * column).join(summary))
    return "\n".join([*lines, "", "`samerun rule CODE` explains one.\n"])


def explained(code: str, text: str, width: int) -> str:
    lines = []
    for line in _SOFT_BREAK.sub(" ", f"{code}: {inspect.cleandoc(text)}").split("\n"):
        # An indented line is code.
        if line.startswith(" "):
            lines.append(line)
        else:
            lines.append("\n  ".join(wrap(line, readable_width(width) - 2)))
    return "\n".join(lines) + "\n"
