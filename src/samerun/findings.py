"""What a check concludes: findings, the checks behind them, and the verdict."""

from dataclasses import dataclass, field
from typing import Any, Literal

Severity = Literal["error", "warning", "note"]
Verdict = Literal["same", "different", "unproven"]


@dataclass(frozen=True)
class Location:
    """A place in the user's code. Lines count from 1, and columns from 0 in UTF-8 bytes."""

    file: str
    line: int
    column: int | None = None
    end_column: int | None = None


@dataclass(frozen=True)
class Related:
    """Another line that takes part in a finding."""

    location: Location
    label: str


@dataclass(frozen=True)
class Finding:
    """One cause of a difference.

    `label` is a few words for the marked source. `evidence` is JSON data: its strings are sentences
    for the reader, under keys such as "reference" and "candidate", and its other values are for programs.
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


@dataclass(frozen=True)
class Check:
    """Whether a rule, or the replay, reached a conclusion. `blocks_proof` marks a skip that rules out "same"."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    reason: str = ""
    blocks_proof: bool = False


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
class Result:
    """The outcome of `check` or `report`. `notices` say how the runs were made, and what that cannot show."""

    findings: tuple[Finding, ...]
    checks: tuple[Check, ...]
    reference: Side | None
    candidate: Side
    notices: tuple[str, ...] = ()
    proof: dict[str, Any] | None = None
    patch: str | None = None

    @property
    def verdict(self) -> Verdict:
        if any(finding.severity != "note" for finding in self.findings):
            return "different"
        proved = any(check.name == "replay" and check.status == "passed" for check in self.checks)
        doubted = any(check.blocks_proof or check.status == "failed" for check in self.checks)
        return "same" if proved and not doubted else "unproven"
