"""What the lead leaves for the runs that follow it: bytes by name, in one growing file for each of its processes."""

import contextlib
import hashlib
import json
import os
import struct
import threading
from pathlib import Path
from typing import Any

from samerun._agent.replay import stage

_HEAD = struct.Struct("<IQ")

# Name -> file, offset and length.
_index: dict[str, tuple[int, int, int]] = {}
_own: dict[int, int] = {}
_is_read = False
# A thread may read batches ahead.
_one_thread = threading.Lock()


def put(name: str, content: bytes | memoryview) -> None:
    with _one_thread:
        _put(name, content)


def _put(name: str, content: bytes | memoryview) -> None:
    if (file := _own.get(os.getpid())) is None:
        path = Path(stage.told.store, f"{os.getpid()}.shelf")
        file = _own[os.getpid()] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    label = name.encode()
    _write(file, _HEAD.pack(len(label), len(content)) + label)
    _index[name] = file, os.lseek(file, 0, os.SEEK_CUR), len(content)
    _write(file, content)


def _write(file: int, content: bytes | memoryview) -> None:
    left = memoryview(content)
    while len(left):
        left = left[os.write(file, left) :]


def _read_index() -> None:
    global _is_read
    _is_read = True
    for path in Path(stage.told.store).glob("*.shelf"):
        file, size, offset = os.open(path, os.O_RDONLY), path.stat().st_size, 0
        while offset + _HEAD.size <= size:
            label, length = _HEAD.unpack(os.pread(file, _HEAD.size, offset))
            start = offset + _HEAD.size + label
            if start + length <= size:
                _index[os.pread(file, label, offset + _HEAD.size).decode()] = file, start, length
            offset = start + length


def _find(name: str) -> tuple[int, int, int] | None:
    with _one_thread:
        if not (_is_read or stage.told.lead):
            _read_index()
    return _index.get(name)


def get(name: str) -> bytes | None:
    found = _find(name)
    return found and os.pread(found[0], found[2], found[1])


def read_into(name: str, target: memoryview) -> None:
    found = _find(name)
    assert found is not None
    done = 0
    while done < len(target):
        done += os.preadv(found[0], [target[done:]], found[1] + done)


def put_value(name: str, value: Any) -> None:
    """Of what all the lead's ranks have, only the first keeps a copy."""
    if stage.rank() == 0:
        put(name, json.dumps(value).encode())


def get_value(name: str) -> Any:
    return json.loads(get(name) or "null")


def for_sample(name: str, sample: int, own: Any) -> bytes | None:
    """What the lead first had for this sample. `own` makes the bytes that it offers."""
    name = f"{name} {sample}"
    if sample < 0:
        return _first_offered(name, own)
    if stage.told.lead and name not in _index:
        put(name, own())
    return get(name)


def _first_offered(name: str, own: Any) -> bytes | None:
    """Several of the lead's ranks may be dealt this sample, at about the same time."""
    path = Path(stage.told.store, hashlib.blake2b(name.encode(), digest_size=12).hexdigest())
    if stage.told.lead and not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(own())
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
    return path.read_bytes() if path.exists() else None
