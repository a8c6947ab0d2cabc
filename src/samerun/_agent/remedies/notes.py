"""Says what the remedies changed and what they could not, once for all the processes that share a folder."""

import os
import zlib
from pathlib import Path

from samerun._agent import manifest
from samerun._agent.hooks import intercept
from samerun._core.messages import say

MEASURE = "If that is a fault, `check --fix --keep DIR` can measure it for `run --fix --like DIR`"

_folder: Path | None = None
_quiet = False
_said: set[str] = set()


def configure(folder: str | None, quiet: bool) -> None:
    global _folder, _quiet
    _folder, _quiet = Path(folder) if folder else None, quiet


def changed(code: str, text: str) -> None:
    _say(f"Remedy for {code}: {text}.")


def could_not(code: str, text: str) -> None:
    _say(f"Limit of the remedy for {code}: {text}.")


def say_missing_hooks() -> None:
    for target in manifest.missing().keys() & intercept.requests.keys():
        _say(f"Limit of the remedies: they hook into `{target}`, which is missing here, and so may cure less.")


def _say(text: str) -> None:
    if text not in _said:
        _said.add(text)
        if _is_first_to_say(text) and not _quiet:
            say(text)


def _is_first_to_say(text: str) -> bool:
    data = text.encode(errors="replace")
    try:
        if _folder is not None:
            with (_folder / f"{zlib.crc32(data):08x}.txt").open("xb") as file:
                file.write(data)
            return True
    except FileExistsError:
        return False
    except OSError:
        # Another node does not have the folder.
        pass
    return os.environ.get("RANK", "0") == "0"
