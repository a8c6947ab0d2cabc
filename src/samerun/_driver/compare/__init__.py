"""One module for each part of a run: what a trial shows of it, and where the sides differ in it."""

from dataclasses import dataclass, field

from samerun._core.findings import Coverage, Part
from samerun._driver.records.replayed import Gap

NOT_TO_THE_END = "a run was not followed to its end (see --max-samples and --skim-seconds)"


@dataclass
class Outcome:
    """Equal only if it has an `extent`, and neither gaps nor a `doubt`."""

    extent: str = ""
    gaps: list[Gap] = field(default_factory=list)
    doubt: str = ""
    # Why there is nothing to compare.
    absence: str = ""

    def row(self, part: Part) -> Coverage:
        if self.gaps:
            return Coverage(part, "different", self.extent, masked=bool(self.doubt), reason=self.doubt)
        if self.doubt or not (self.extent or self.absence):
            return Coverage(part, "unverified", self.extent, self.doubt or "nothing of it was compared")
        return Coverage(part, "absent", reason=self.absence) if self.absence else Coverage(part, "equal", self.extent)


def short(name: str) -> str:
    return f"`{name.partition('/')[2] or 'the model'}`"


def some(names: list[str]) -> str:
    return ", ".join(map(short, names[:2])) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")


def either(first_is_own: object, first: str, second: str) -> tuple[str, str]:
    """Two states, as the candidate's and the reference's."""
    return (first, second) if first_is_own else (second, first)
