"""A pin's file: a title line with its format, and then its content as MessagePack under xz, which has a checksum.

Users commit these. Within a format, a field with a default may be added here or to a class that a pin holds. Any other
change to them, or to how the replay names and keys things, needs a new format and a migration.
"""

import lzma
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import msgspec

from samerun._core.errors import SamerunError
from samerun._core.findings import Part
from samerun._core.jobs import Shrink
from samerun._core.model_size import Built
from samerun._core.record import schema
from samerun._core.replay import Call, Pairing, Report, Traced
from samerun._driver.pins.packing import packed, unpacked
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream

FORMAT = 1
LARGEST = 200_000
_TITLE = b"samerun pin, format "
_LARGEST_CONTENT = 2**26
_EVENTS = {kind.__name__: kind for kind in get_args(schema.Event)}
# Numbers and their tags fall at any offset, so a byte's place says nothing.
_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 6 | lzma.PRESET_EXTREME, "pb": 0}]


@dataclass
class Recorded:
    """One process's record, with its events by kind."""

    events: dict[str, list[Any]]
    status: schema.Status


@dataclass
class Trace:
    """What one rank did in one turn, module by module and call by call."""

    outputs: list[Traced]
    calls: list[Call]


@dataclass
class Pin:
    record: list[Recorded]
    # The side that is checked trains on as many for real, and is shrunk alike.
    max_samples: int
    shrink: Shrink | None = None
    built: list[Built] = field(default_factory=list)
    # How it was replayed. See `Instructions` and `Plan`.
    ranges: list[tuple[int, int]] = field(default_factory=list)
    fewest: int = 0
    skims: bool = False
    width: int = 0
    smooth: bool = False
    pairings: dict[str, Pairing] = field(default_factory=dict)
    # What its lead left: by name, and for each loader the ids of its samples beside their indices.
    shelved: dict[str, bytes] = field(default_factory=dict)
    indices: dict[str, tuple[list[int], list[int]]] = field(default_factory=dict)
    # By a digest of a printed line's wording, the places of the numbers that it keeps.
    reported: dict[str, list[int]] = field(default_factory=dict)
    lead: list[Report] = field(default_factory=list)
    nudged: list[Report] = field(default_factory=list)
    traces: dict[int, list[Trace]] = field(default_factory=dict)
    # Why a part cannot be proved from it.
    doubts: dict[Part, str] = field(default_factory=dict)

    def run(self, path: Path) -> Run:
        streams = []
        for recorded in self.record:
            # A later release may add kinds of event within this format.
            known = ((kind, recorded.events.get(name, [])) for name, kind in _EVENTS.items())
            events = [msgspec.convert(event, kind) for kind, listed in known for event in listed]
            streams.append(Stream(path, events, recorded.status))
        return Run(streams, path)


def encode(content: object) -> bytes:
    plain = msgspec.to_builtins(content, builtin_types=(bytes,))
    return b"%s%d\n%s" % (_TITLE, FORMAT, lzma.compress(msgspec.msgpack.encode(packed(plain)), filters=_FILTERS))


def decode(content: bytes, path: Path) -> Pin:
    title, _, body = content.partition(b"\n")
    version = title.removeprefix(_TITLE).strip()
    if content.startswith(b"version https://git-lfs"):
        raise SamerunError(f"{path} is a pointer of Git LFS, and not the pin itself. Run `git lfs pull`.")
    if not title.startswith(_TITLE) or not version.isdigit() or not 0 < len(version) < 9 or not int(version):
        raise SamerunError(f"{path} is not a samerun pin. Make one with `samerun pin -o FILE CMD`.")
    if int(version) > FORMAT:
        raise SamerunError(
            f"{path} is in pin format {int(version)}, and this samerun reads up to format {FORMAT}. Upgrade samerun."
        )
    try:
        reader = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=_LARGEST_CONTENT)
        plain = reader.decompress(body, _LARGEST_CONTENT)
        if not reader.eof or reader.unused_data.strip():
            raise ValueError("it does not end where it should")
        pin = msgspec.convert(unpacked(msgspec.msgpack.decode(plain)), Pin)
        if not (pin.run(path).trained and pin.ranges and pin.lead and pin.nudged and pin.width):
            raise ValueError("it holds no training")
    except (lzma.LZMAError, msgspec.MsgspecError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise SamerunError(
            f"{path} is damaged ({error}). A pin is binary: restore it from version control, or pin the recipe again."
        ) from None
    return pin


def read_pin(path: Path) -> Pin:
    return decode(_head(path), path)


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(2 * LARGEST)
    except FileNotFoundError:
        raise SamerunError(
            f"There is no pin {path}. Make it with `samerun pin -o FILE CMD`, or in tests with `pytest --samerun-pin`."
        ) from None
    except OSError as error:
        raise SamerunError(f"Cannot read the pin {path}: {error.strerror}.") from None


def require_replaceable(path: Path) -> None:
    """A slip, such as naming the training script, must not cost a file."""
    if path.exists() and not (path.is_file() and (not (head := _head(path)) or head.startswith(_TITLE))):
        raise SamerunError(f"{path} exists, and is not a pin. Name another file, or delete it.")
    if not os.access(folder := path.resolve().parent, os.W_OK):
        raise SamerunError(
            f"Cannot write {path}: {f'there is no folder {folder}' if not folder.is_dir() else 'no permission'}."
        )


def write_pin(path: Path, content: bytes) -> None:
    """An earlier pin stays until the new one is whole."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(target)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise SamerunError(f"Cannot write {path}: {error.strerror}.") from None
