"""What a check concludes: findings, what was compared, and the verdict."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Severity = Literal["error", "warning", "note"]
Verdict = Literal["same", "different", "unproven"]
Part = Literal["data", "parameters", "state", "noise", "step", "optimizer", "schedule", "length", "evaluation"]
PARTS: tuple[Part, ...] = get_args(Part)
# A distribution, its version, and a file, line and function in it.
LibraryLine = tuple[str, str, str, int, str]


@dataclass(frozen=True)
class Location:
    """A place in the user's code. Lines count from 1, and columns from 0 in UTF-8 bytes.

    `inside` are the lines of libraries that it was running at the time, innermost first.
    """

    file: str
    line: int
    column: int | None = None
    end_column: int | None = None
    inside: tuple[LibraryLine, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Related:
    """Another line that takes part in a finding."""

    location: Location
    label: str


@dataclass(frozen=True)
class Library:
    """The distribution that a cause is in, and its line there."""

    name: str
    version: str
    location: Location
    label: str = ""
    # None where it is not known.
    reference_version: str | None = None


@dataclass(frozen=True)
class Finding:
    """One cause of a difference.

    `label` is a few words for the marked source. `evidence` is JSON data: its strings are sentences
    for the reader, under keys such as "reference" and "candidate", and its other values are for programs.
    It was `tried` if the fix, or its remedy, was applied, and the finding was seen to go with no new one.
    Where the cause is in a `library`, `location` is the user's line that leads there.
    """

    code: str
    message: str
    fix: str
    location: Location | None = None
    severity: Severity = "error"
    label: str = ""
    evidence: dict[str, Any] = field(default_factory=dict)
    related: tuple[Related, ...] = ()
    accepted: bool = False
    tried: bool = False
    library: Library | None = None


@dataclass(frozen=True)
class Check:
    """Whether a rule, or the replay, reached a conclusion. `blocks_proof` marks a skip that rules out "same"."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    reason: str = ""
    blocks_proof: bool = False


@dataclass(frozen=True)
class Coverage:
    """One part of the run. `extent` is what was compared, and `reason` why it is not simply equal.

    `codes` are the findings that make it different. `masked` is set where they could not be neutralised, so that
    another cause may hide behind them.
    """

    part: Part
    status: Literal["equal", "different", "unverified", "absent"] = "unverified"
    extent: str = ""
    reason: str = ""
    codes: tuple[str, ...] = ()
    masked: bool = False


@dataclass(frozen=True)
class FirstStep:
    """A replayed step, counted from 1, on the same weights and samples. Norms are taken before any clipping."""

    step: int
    reference_loss: float | None
    candidate_loss: float | None
    reference_norm: float | None
    candidate_norm: float | None


@dataclass(frozen=True)
class Side:
    """What ran as the reference or the candidate, and how much of it was seen."""

    command: str
    processes: int
    steps: int
    samples: int
    device: str
    ending: Literal["finished", "stopped", "crashed", "hung", "cut off"]


@dataclass(frozen=True)
class SetupDifference:
    """Something that the sides run on. None stands for a package that is not installed, or a key that is not set."""

    kind: Literal["commit", "python", "package", "setting", "switch"]
    name: str
    reference: str | None
    candidate: str | None


@dataclass(frozen=True)
class Result:
    """The outcome of `check` or `report`. `notices` say how the runs were made, and what that cannot show."""

    findings: tuple[Finding, ...]
    checks: tuple[Check, ...]
    reference: Side | None
    candidate: Side
    notices: tuple[str, ...] = ()
    proof: dict[str, Any] | None = None
    patch: str | None = None
    coverage: tuple[Coverage, ...] = tuple(map(Coverage, PARTS))
    first_steps: tuple[FirstStep, ...] = ()
    setup_differences: tuple[SetupDifference, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """A part that only differs by notes or accepted findings is no alarm, and no proof either."""
        alarms = {finding.code for finding in self.findings if finding.severity != "note"}
        if any(alarms.intersection(row.codes) for row in self.coverage):
            return "different"
        return "same" if all(row.status in ("equal", "absent") for row in self.coverage) else "unproven"

    @property
    def is_exhaustive(self) -> bool:
        """Whether the findings are all that differs: every part was compared, with their causes neutralised."""
        return not any(row.status == "unverified" or row.masked for row in self.coverage)
