"""What the replay's further passes found out about a device's arithmetic, for the rules to explain."""

from dataclasses import dataclass, field
from typing import Literal

from samerun.record.replayed import ReplayedStep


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


@dataclass
class WrongOperator:
    suspect: Suspect
    # The replayed step, once the CPU computes the suspects in the device's place.
    without: ReplayedStep
    # Other operators that the CPU computed too.
    others: list[str] = field(default_factory=list)


@dataclass
class Emulated:
    """The reference's first steps in a shorter arithmetic, against its own in float32."""

    arithmetic: str
    # Why there are no steps.
    obstacle: str = ""
    steps: list[ReplayedStep] = field(default_factory=list)
    products: int = 0
    # By tensor: the updates to single weights, and how many of them bfloat16 weights could not hold.
    updates: dict[str, tuple[int, int]] = field(default_factory=dict)
