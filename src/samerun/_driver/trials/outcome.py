"""What one run of one setup came to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from samerun._driver.trials.metrics import Point

Status = Literal["ok", "crashed", "nan", "no-metric"]


@dataclass(frozen=True)
class Outcome:
    """`value` is set exactly when `status` is "ok". Otherwise `detail` says what went wrong.

    `losses` are the last values of the run's losses. They show that a seed mattered even where the metric is
    saturated. `stored` says that an earlier study had made the run. `note` is for the report.
    """

    seed: int | str
    status: Status
    value: float | None = None
    detail: str = ""
    curve: tuple[Point, ...] = ()
    name: str = ""
    source: str = ""
    percent: bool = False
    losses: tuple[float, ...] = ()
    seconds: float = 0.0
    stored: bool = False
    folder: Path | None = None
    note: str = ""


# The reference's run, then the candidate's.
Pair = tuple[Outcome, Outcome]
