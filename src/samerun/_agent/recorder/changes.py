"""Compares a step's signature with its optimizer's last, and writes a bounded number of the changes."""

import re
from collections.abc import Hashable, Iterator
from typing import Any

from samerun._agent.loop.signals import position
from samerun._agent.recorder.recording import recorder
from samerun._core.record import schema

# By what a part is called and whose it is. A dictionary holds several, each called by its key as well.
Signature = dict[tuple[str, Hashable], Any]

_DENSE_CHANGES = 8
_SPACING = 1.5
# Apart, so that what changes all the time leaves room for what changes late.
_MOST_PARTS = 128
_MOST_REPEATS = 256
_NUMBER = re.compile(r"\d+")
_ABSENT = object()


class _Written:
    def __init__(self) -> None:
        self.steps: dict[str, list[int]] = {}
        self.repeats = 0
        self.is_full = False


def between(known: Signature, signature: Signature) -> Iterator[str]:
    """A part that only one of them has was not looked at in the other, which is no change."""
    for key, value in signature.items():
        if key in known and (old := known[key]) != value:
            if type(value) is dict:
                names = (name for name in {*old, *value} if old.get(name, _ABSENT) != value.get(name, _ABSENT))
                yield from sorted(f"{key[0]}.{name}" for name in names)
            else:
                yield key[0]


def write(parts: list[str]) -> None:
    """Of layers that differ only in their number and change together, the first stands for all."""
    record, step = recorder(), position().steps
    written = record.state(_Written)
    firsts: dict[str, str] = {}
    for what in parts:
        firsts.setdefault(_NUMBER.sub("", what), what)
    for what in firsts.values():
        if (steps := written.steps.get(what)) is None:
            if len(written.steps) < _MOST_PARTS:
                written.steps[what] = [step]
                record.add(schema.Change(step, what))
            elif not written.is_full:
                written.is_full = True
                record.note("signature", f"From step {step} on, more parts of a step changed than a record holds.")
        elif written.repeats < _MOST_REPEATS and (len(steps) < _DENSE_CHANGES or step >= _SPACING * steps[-1]):
            written.repeats += 1
            steps.append(step)
            record.add(schema.Change(step, what))
