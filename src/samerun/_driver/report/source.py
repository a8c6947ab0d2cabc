"""The user's source line behind a location."""

import linecache
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from rich.cells import cell_len

from samerun._core.findings import Finding, Location
from samerun._core.secrets import Secrets, masked
from samerun._driver.report.text import one_line

_ELLIPSIS = "..."


@dataclass(frozen=True)
class Excerpt:
    """A line, cut around the part that a finding points at. All three parts are safe to show."""

    before: str
    marked: str
    after: str

    def fitted(self, width: int) -> "Excerpt":
        """Shorten a long line, keeping the start of the marked part in view."""
        before, marked, after = self.before, self.marked, self.after
        if cell_len(before + marked + after) <= width:
            return self
        before = before.lstrip()
        room = max(width // 3, width - cell_len(marked) - min(cell_len(after), len(_ELLIPSIS)))
        before = _clip(before[::-1], room)[::-1]
        marked = _clip(marked, width - cell_len(before))
        return Excerpt(before, marked, _clip(after, width - cell_len(before + marked)))


@dataclass(frozen=True)
class Place:
    """A location, ready to show. It has no excerpt where the source is not on this machine."""

    path: str
    line: int
    column: int | None
    excerpt: Excerpt | None
    label: str
    primary: bool

    @property
    def address(self) -> str:
        return f"{one_line(self.path)}:{self.line}" + (f":{self.column}" if self.column else "")


def places(finding: Finding) -> list[Place]:
    """The finding's own line, the library's that it leads to, and then the related ones."""
    own = [_place(finding.location, finding.label, primary=True)] if finding.location else []
    if library := finding.library:
        own.append(_place(library.location, f"{library.name} {library.version}: {library.label}", primary=False))
    return own + [_place(related.location, related.label, primary=False) for related in finding.related]


def relative(file: str, folder: Path | None = None) -> str:
    """The path from `folder`, by default the working folder, if the file is inside it."""
    path, folder = Path(file), folder or Path.cwd()
    return str(path.relative_to(folder)) if path.is_relative_to(folder) else file


def _place(location: Location, label: str, *, primary: bool) -> Place:
    line = _source_line(location).encode(errors="replace")
    text = line.decode()
    start, end = location.column, location.end_column
    column = None if start is None else len(line[:start].decode(errors="ignore")) + 1 if line else start + 1
    # Columns outside the line mean that the file has changed since the run.
    if start is None or not 0 <= start < len(line):
        start, end = len(line) - len(line.lstrip()), None
    if end is None or end <= start:
        end = len(line)
    cuts = [len(line[:offset].decode(errors="ignore")) for offset in (0, start, end, len(line))]
    secrets = Secrets().spans(text, is_source=True)
    parts = (one_line(masked(text, secrets, *cut)) for cut in pairwise(cuts))
    excerpt = Excerpt(*parts) if line else None
    return Place(relative(location.file), location.line, column, excerpt, one_line(label), primary)


def _source_line(location: Location) -> str:
    path = Path(location.file)
    # Reading a pipe such as /dev/stdin would block. A notebook's cells are in linecache, and not on disk.
    if path.exists() and not path.is_file():
        return ""
    linecache.checkcache(location.file)
    return linecache.getline(location.file, location.line).rstrip()


def _clip(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    if width < len(_ELLIPSIS):
        return ""
    text = text[:width]
    while cell_len(text) > width - len(_ELLIPSIS):
        text = text[:-1]
    return text + _ELLIPSIS
