"""What the lead leaves for the runs that follow it."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samerun._agent.replay import stage
from samerun._core.shelf import Shelf


@functools.cache
def _shelf() -> Shelf:
    return Shelf(stage.told.store, reads_others=not stage.told.lead)


def put(name: str, content: bytes | memoryview) -> None:
    _shelf().put(name, content)


def get(name: str) -> bytes | None:
    return _shelf().get(name)


def read_into(name: str, target: memoryview) -> None:
    _shelf().read_into(name, target)


def put_value(name: str, value: Any) -> None:
    """Of what all the lead's ranks have, only the first keeps a copy."""
    if stage.rank() == 0:
        put(name, json.dumps(value).encode())


def get_value(name: str) -> Any:
    return json.loads(get(name) or "null")


def for_sample(name: str, sample: int, own: Callable[[], bytes]) -> bytes | None:
    """What the lead first had for this sample. `own` makes the bytes that it offers."""
    name = f"{name} {sample}"
    if sample < 0:
        return _first_offered(name, own)
    if stage.told.lead and name not in _shelf():
        put(name, own())
    return get(name)


def content_of(name: str, sample: int, own: Callable[[], bytes]) -> bytes | None:
    """The same for the sample itself. A pin holds none, so there they come from this side's own earlier pass."""
    if (pin := stage.told.pin) is None:
        return for_sample(name, sample, own)
    if pin.supplied is not None:
        return _supply(pin.supply, True).get(f"{name} {pin.supplied.get(sample)}")
    _supply(pin.supply, False).put(f"{name} {sample}", content := own())
    return content


_supply = functools.cache(Shelf)


def _first_offered(name: str, own: Callable[[], bytes]) -> bytes | None:
    """Several of the lead's ranks may be dealt this sample, at about the same time."""
    path = Path(stage.told.store, hashlib.blake2b(name.encode(), digest_size=12).hexdigest())
    if stage.told.lead and not path.exists():
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(own())
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
        draft.unlink()
    return path.read_bytes() if path.exists() else None


def install() -> None:
    """Two threads that came to it at once would each make a shelf."""
    _shelf()
    if stage.told.pin:
        _supply(stage.told.pin.supply, stage.told.pin.supplied is not None)
