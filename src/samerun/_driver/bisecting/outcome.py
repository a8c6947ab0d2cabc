"""What a bisection has found."""

from dataclasses import dataclass
from typing import Literal

from samerun._core.findings import Result
from samerun._driver.bisecting.versions import Version

# "alike" is unproven, but without the difference that the ends have. "undecided" is unproven in just that.
Answer = Literal["same", "alike", "different", "undecided", "skipped"]


@dataclass(frozen=True)
class Step:
    """One check. `detail` is the findings' codes, or why there is no proof or no verdict."""

    reference: Version
    candidate: Version
    answer: Answer
    detail: str = ""
    is_resumed: bool = False

    @property
    def differs(self) -> bool | None:
        return None if self.answer in ("undecided", "skipped") else self.answer == "different"


@dataclass(frozen=True)
class Bisection:
    """The change came with one of the `suspects`, oldest first. It `is_repair` if it leads towards `good`.

    `result` is the check of the two versions in `pair`, the reference first, which are as near to it as would run.
    """

    noun: str
    package: str | None
    good: Version
    bad: Version
    suspects: tuple[Version, ...]
    is_repair: bool
    pair: tuple[Version, Version]
    result: Result
    steps: tuple[Step, ...]
    notices: tuple[str, ...]

    @property
    def verdict(self) -> Literal["found", "range"]:
        return "found" if len(self.suspects) == 1 else "range"

    @property
    def is_proved(self) -> bool:
        """Whether each version that was taken for good was proved the same as it."""
        return all(step.answer != "alike" for step in self.steps)
