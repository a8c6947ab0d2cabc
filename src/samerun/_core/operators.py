"""An operator that a device computes wrongly, as the script's process reports it."""

from dataclasses import dataclass
from typing import Literal

# The words by which samerun knows its own scripts, and their failure from any other.
SIGNATURE = "Written by samerun:"
FAILURE = "differs from float64 on the CPU"


@dataclass
class Script:
    """A standalone script that makes one call."""

    source: str
    holds_data: bool
    interpreter: str
    # The variables that choose the device, as the script's process had them.
    variables: dict[str, str]


@dataclass
class Suspect:
    """A call whose result on the device is not the CPU's. Errors are the largest, relative to the largest value."""

    site: str
    operator: str
    call: str
    device: str
    direction: Literal["forward", "backward"]
    error: float
    floor: float
    # The user's frames, innermost first: file, line, function, column and end column.
    stack: list[tuple[str, int, str, int | None, int | None]]
    script: Script | None = None
