"""What the guard reports."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from samerun._core.errors import SamerunError

Action = Literal["warn", "raise"]

FIXES = {
    "shared-noise": "Draw it with samerun.invariant, or start the job with `samerun run --fix`.",
    "duplicate-samples": "Give each rank its own shard, with DistributedSampler or samerun.invariant.Loader.",
    "unsynced-init": "Build the model from one seed, or broadcast its weights.",
    "replica-drift": "Reduce every gradient before the step, and make every change to the weights on all ranks.",
    "schedule-horizon": "Work out its length after the data is sharded, in the units in which it is stepped.",
    "schedule-pace": "Step the scheduler alike on all ranks, from a metric that was reduced over them.",
}
# Not a fault of the job: a check that could not be made.
UNCHECKED = "unchecked"


class GuardWarning(UserWarning):
    """The guard found a fault, or could not make a check."""


@dataclass(frozen=True)
class Fault:
    """`code` is one of samerun's finding codes."""

    code: str
    message: str

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}. {FIXES[self.code]} More: samerun rule {self.code}"


def check_options(on_fault: str, ignore: Collection[str]) -> None:
    if on_fault not in ("warn", "raise"):
        raise SamerunError(f"on_fault must be 'warn' or 'raise', not {on_fault!r}")
    if isinstance(ignore, str) or not set(ignore) <= {*FIXES, UNCHECKED}:
        raise SamerunError(f"ignore must be a list of codes from {', '.join([*FIXES, UNCHECKED])}; not {ignore!r}")
