"""Arranges plain data so that it compresses well: alike values side by side, and counts as their steps."""

import itertools
from typing import Any

# No key of the data itself begins so.
_COLUMNS, _JOINED, _STEPS = "\0columns", "\0joined", "\0steps"
_FEWEST = 4


def packed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: packed(member) for key, member in value.items()}
    if not isinstance(value, list | tuple):
        return value
    kinds = set(map(type, value)) if len(value) >= _FEWEST else set()
    if kinds == {dict} and value[0] and all(list(row) == list(value[0]) for row in value):
        return {_COLUMNS: {key: packed([row[key] for row in value]) for key in value[0]}}
    if kinds and kinds <= {list, tuple}:
        return {_JOINED: [packed(list(map(len, value))), packed(list(itertools.chain(*value)))]}
    if kinds == {int}:
        steps = [later - earlier for earlier, later in itertools.pairwise([0, *value])]
        if len(set(steps)) < len(set(value)) / 2 and max(map(abs, steps)) < 2**63:
            return {_STEPS: steps}
    return list(map(packed, value))


def unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(unpacked, value))
    if not isinstance(value, dict):
        return value
    if _COLUMNS in value:
        columns = unpacked(value[_COLUMNS])
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if _JOINED in value:
        lengths, joined = unpacked(value[_JOINED])
        members = iter(joined)
        return [list(itertools.islice(members, length)) for length in lengths]
    if _STEPS in value:
        return list(itertools.accumulate(value[_STEPS]))
    return {key: unpacked(member) for key, member in value.items()}
