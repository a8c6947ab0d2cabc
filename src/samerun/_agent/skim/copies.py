"""Stand-ins for a batch or a model's output."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def rebuilt(value: Any, leaf: Callable[[Tensor], Tensor]) -> Any:
    """In new containers, since scripts pop from them and assign to them."""
    if isinstance(value, Tensor):
        return leaf(value)
    if type(value) in (list, tuple):
        return type(value)([rebuilt(member, leaf) for member in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(rebuilt(member, leaf) for member in value)
    if isinstance(value, MutableMapping):
        twin = copy.copy(value)
        for key, member in value.items():
            twin[key] = rebuilt(member, leaf)
        return twin
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        record = copy.copy(value)
        vars(record).update(rebuilt(vars(value), leaf))
        return record
    return value
