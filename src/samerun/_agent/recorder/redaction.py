"""A command line without its secrets."""

import re
from collections.abc import Sequence
from pathlib import PurePath

_NAME = re.compile(r"--[A-Za-z][\w.-]{0,40}|-[A-Za-z]")
_KEY = re.compile(r"[-+~]{0,2}[A-Za-z][\w.-]{0,40}")
_SMALL_NUMBER = re.compile(r"-?(\d{1,5}(\.\d{1,6})?|\.\d{1,6})([eE]-?\d{1,2})?")
_SENSITIVE = re.compile(r"pass|pwd|pin|secret|key|token|auth|cred", re.IGNORECASE)
_HIDDEN = "..."


def redact(argv: Sequence[str]) -> str:
    """Keeps the script's name, the names of options, and small numbers. Any other value may be a secret."""
    words = [PurePath(argv[0]).name] if argv else []
    sensitive = False
    for word in argv[1:]:
        key, equals, value = word.partition("=")
        if sensitive:
            words.append(_HIDDEN)
        elif equals and value.strip("=") and _KEY.fullmatch(key):
            harmless = _SMALL_NUMBER.fullmatch(value) and not _SENSITIVE.search(key)
            words.append(f"{key}={value if harmless else _HIDDEN}")
        else:
            words.append(word if _NAME.fullmatch(word) or _SMALL_NUMBER.fullmatch(word) else _HIDDEN)
        sensitive = bool(_NAME.fullmatch(word) and _SENSITIVE.search(word))
    return " ".join(words)
