"""A pin in the place of a check's reference."""

import dataclasses
from pathlib import Path

from samerun._core.errors import SamerunError
from samerun._core.findings import Result
from samerun._core.model_size import leave
from samerun._driver.checking.observing import Side
from samerun._driver.checking.results import BOTH_ALONE
from samerun._driver.launch import Command
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.pins.file import Pin, read_pin
from samerun._driver.settings import Settings

_MADE_UP = (
    "A pin holds no weights, so both sides were replayed on weights that are made up from its sums. "
    "The losses and numbers above are theirs, and not those of real training."
)


@dataclasses.dataclass
class PinnedSide(Side):
    pin: Pin

    def __str__(self) -> str:
        return f"{self.run.folder}, a pin of {self.run.first.process.command}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PinnedSetup(Setup):
    """Its command is never started."""

    pin: Pin
    path: Path

    @classmethod
    def read(cls, path: Path) -> "PinnedSetup":
        return cls.of(read_pin(path), path)

    @classmethod
    def of(cls, pin: Pin, path: Path) -> "PinnedSetup":
        return cls("reference", Command(tuple(pin.run(path).first.process.command.split())), pin=pin, path=path)

    def as_pinned(self, settings: Settings) -> Settings:
        """The candidate must train for real as far as the pinned run did, on a model of that size."""
        if settings.fix:
            raise SamerunError("--fix cures both sides, and a pin cannot be run again. Check without it: --no-fix.")
        return dataclasses.replace(settings, max_samples=self.pin.max_samples, train_seconds=0)

    def opened(self, workspace: Workspace) -> PinnedSide:
        workspace.shrink, workspace.is_shrink_settled = self.pin.shrink, True
        folder = workspace.new_folder("pin")
        for number, model in enumerate(self.pin.built):
            leave(str(folder), model, number)
        return PinnedSide(self, self.pin.run(self.path), folder, self.pin)


def with_what_a_pin_is(result: Result) -> Result:
    """One process on both sides is no slip here."""
    notices = [notice for notice in result.notices if notice != BOTH_ALONE]
    return dataclasses.replace(result, notices=(*[_MADE_UP] * bool(result.first_steps), *notices))
