"""One version of the code, made ready to run, and a check between two of them."""

import contextlib
import dataclasses
import linecache
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from samerun._core.errors import SamerunError
from samerun._core.findings import Location, Result, Side
from samerun._driver import checking
from samerun._driver.launch import Command, Launcher
from samerun._driver.launch.workspace import Progress
from samerun._driver.settings import Settings


@dataclass(frozen=True)
class Version:
    """`id` is a commit's whole hash or a release's number, `name` is for people, and `title` is a commit's subject."""

    id: str
    name: str
    title: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.name} ({self.title})" if self.title else self.name


class Prepared:
    """A version that can be run. As it stands, it is the user's own files and environment."""

    def __init__(self, version: Version, folder: Path | None = None) -> None:
        self.version, self.folder = version, folder

    def command(self, given: Command) -> Command:
        return given

    def lasting(self, text: str) -> str:
        """`text` with no path into the scratch folder."""
        return text

    def label(self, file: str) -> str:
        """What a finding calls that file."""
        return file

    def users_path(self, path: str) -> str | None:
        """The file or folder of the user's that `path` stands for. None if it is the version's own."""
        return path

    def is_among(self, imported: Collection[str]) -> bool:
        """Whether what makes this version is among the library files and folders that a run has `imported`."""
        return True

    def vouched(self, result: Result) -> Result:
        """`result`, as far as the runs really were of this version. Raises SamerunError if they were not."""
        return result


class Source(Protocol):
    """Where versions come from. `noun` is what one is called."""

    noun: str
    package: str | None

    def named(self, name: str, /) -> Version: ...

    def current(self) -> Version:
        """The one that the user has now."""

    def identity(self) -> object: ...

    def prepare(self, version: Version, folder: Path) -> Prepared: ...

    def notices(self, *ends: Version) -> list[str]: ...

    def ancestor(self, one: Version, other: Version) -> Version | None:
        """The newest that both come from, which may be either."""

    def parents(self, version: Version) -> list[Version]: ...

    def history(self, old: Version, new: Version) -> dict[Version, list[Version]]:
        """Those after `old` up to `new`, oldest first, each with its parents among them and `old`."""


@dataclass(frozen=True)
class Compared:
    """`sources` are the lines of the files that the findings point at and that were only in a scratch folder."""

    result: Result
    sources: Mapping[str, list[str]]

    def shown(self) -> Result:
        """Reports and `accept` comments read their lines from linecache."""
        for label, lines in self.sources.items():
            # An entry with no time is never checked against the disk.
            linecache.cache[label] = (sum(map(len, lines)), None, lines, label)
        return self.result


@contextlib.contextmanager
def scratch_folder(settings: Settings) -> Iterator[Path]:
    try:
        folder = Path(tempfile.mkdtemp(prefix="samerun-", dir=settings.scratch)).resolve()
    except OSError as error:
        raise SamerunError(
            f"Cannot make a scratch folder in {Path(error.filename).parent}: {error.strerror}."
        ) from None
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def compare(
    sides: tuple[Prepared, Prepared],
    commands: tuple[Command, Command],
    settings: Settings,
    progress: Progress | None,
    launcher: Launcher | None,
    interrupted: threading.Event | None = None,
    show_early: Callable[[Result], None] | None = None,
) -> Compared:
    """`commands` are those that the sides have made."""
    early = show_early and (lambda result: show_early(_outlasting(result, sides).shown()))
    try:
        result = checking.check(*commands, settings, progress, launcher, interrupted=interrupted, show_early=early)
    except SamerunError as error:
        message = sides[0].lasting(sides[1].lasting(str(error)))
        for role, side in zip(("reference", "candidate"), sides, strict=True):
            message = message.replace(f"The {role} (", f"The {role}, {side.version.name} (", 1)
        raise SamerunError(message) from None
    for side in sides:
        result = side.vouched(result)
    return _outlasting(result, sides)


def _outlasting(result: Result, sides: tuple[Prepared, Prepared]) -> Compared:
    sources: dict[str, list[str]] = {}

    def lasting(value: Any) -> Any:
        if isinstance(value, str):
            return sides[0].lasting(sides[1].lasting(value))
        if isinstance(value, Mapping):
            return {lasting(key): lasting(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(lasting, value))
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        fields = {field.name: lasting(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if isinstance(value, Location):
            fields["file"] = label = sides[0].label(sides[1].label(value.file))
            if not Path(label).is_absolute():
                sources[label] = linecache.getlines(value.file)
        return dataclasses.replace(value, **fields)

    def named(side: Side, prepared: Prepared) -> Side:
        return dataclasses.replace(side, command=f"{side.command}  # {prepared.version.name}")

    result = lasting(result)
    reference = result.reference and named(result.reference, sides[0])
    result = dataclasses.replace(result, reference=reference, candidate=named(result.candidate, sides[1]))
    return Compared(result, sources)
