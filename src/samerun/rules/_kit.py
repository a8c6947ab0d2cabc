"""What rules are written with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from samerun.findings import Finding, Location, Related
from samerun.record.run import Run


@dataclass(frozen=True)
class Unchecked:
    """A rule lacked its evidence. Unless the replay covers the same ground, that rules out "same"."""

    reason: str
    blocks_proof: bool = True


Outcomes = Iterator[Finding | Unchecked]

NEEDS_REFERENCE = Unchecked("it needs a reference to compare with")
NEEDS_REPLAY = Unchecked("it needs the replay", blocks_proof=False)
NEEDS_WHOLE_RUN = Unchecked("it needs both runs to their end, and one was not seen that far (see --max-samples)")
NEEDS_SAMPLES = Unchecked("the samples could not be told apart")


def advice(run: Run, plain: str, **by_framework: str) -> str:
    """The fix in the words of the framework that drives the run."""
    return next((by_framework[name] for name in run.frameworks if name in by_framework), plain)


def related(*pairs: tuple[Location | None, str], besides: Location | None) -> tuple[Related, ...]:
    taken = {(besides.file, besides.line)} if besides else set()
    found = []
    for location, label in pairs:
        if location is not None and (location.file, location.line) not in taken:
            taken.add((location.file, location.line))
            found.append(Related(location, label))
    return tuple(found)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Tensors by their names within their model."""
    shown = ", ".join(f"`{name.rpartition('/')[2]}`" for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def side(name: str, run: Run) -> str:
    return f"{name} ({run.describe()})"
