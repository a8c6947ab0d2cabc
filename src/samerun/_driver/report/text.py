"""Make users' text safe to show, and fit it to a width."""

import re

from rich.cells import cell_len

# Control characters, line separators, the marks that reorder text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_CODE_SPAN = re.compile(r"(?<!`)`([^`\n]+)`(?!`)")
_WORD = re.compile(r" *[^ ]+")
_LONGEST_UNBROKEN = 50


def visible(text: str) -> str:
    """Spell out every character that would act on a terminal instead of showing in it, but keep line breaks."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\t", "    "))


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def code_spans(text: str) -> list[tuple[str, bool]]:
    """Split a sentence into pieces, each with whether it stood between backticks."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_CODE_SPAN.split(text)) if piece]


def readable_width(columns: int) -> int:
    return max(40, min(columns, 110))


def _tied(code: re.Match[str]) -> str:
    """`visible` has left no such character."""
    return code[0].replace(" ", "\0") if len(code[1]) <= _LONGEST_UNBROKEN else code[0]


def wrap(text: str, width: int) -> list[str]:
    """Break at spaces. Paths and short code spans stay whole, so that they can be copied."""
    lines: list[str] = []
    for paragraph in visible(text).rstrip().split("\n"):
        if paragraph.startswith("  "):
            # As in a traceback.
            lines.append(paragraph.rstrip(" "))
            continue
        line = ""
        for word in (word.replace("\0", " ") for word in _WORD.findall(_CODE_SPAN.sub(_tied, paragraph))):
            if line and cell_len(line + word) > width:
                lines.append(line)
                line = word.lstrip(" ")
            else:
                line += word
        lines.append(line)
    return lines
