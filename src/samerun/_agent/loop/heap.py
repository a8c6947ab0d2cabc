"""Looks into the script's frames and objects without running any of its code.

So types are asked with `issubclass(type(value), ...)`, since `isinstance` would read a `__class__` property.
"""

import collections
import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from samerun._tensors.access import is_distributed

T = TypeVar("T")
Table = dict[Any, Any] | list[Any] | tuple[Any, ...]
CONTAINERS = (dict, list, tuple, collections.deque)
# Larger integers are likely to be ids, which differ from process to process.
_LARGEST_KEY = 1 << 20


class Nth(NamedTuple):
    """A place in a dictionary whose keys are no names, such as the parameters themselves."""

    place: int


Key = str | int | Nth


def _for_each_type(ask: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(ask)


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor)


@_for_each_type
def ancestry(kind: type) -> frozenset[str]:
    """Each base as "Name" and as "package:Name", so that nothing is imported to recognise a class."""
    names = [(str(vars(base).get("__module__")).partition(".")[0], base.__name__) for base in kind.__mro__]
    return frozenset(form for package, name in names for form in (name, f"{package}:{name}"))


def storage_of(tensor: Any) -> int:
    """The same for tensors that share their memory. Not the address of the data, which a lazy device does not have."""
    try:
        return int((tensor._local_tensor if is_distributed(tensor) else tensor).untyped_storage()._cdata)
    except (RuntimeError, ValueError):
        return id(tensor)


def entries(value: Any) -> list[tuple[Key, Any]]:
    """A container's items, a function's closure, or an object's attributes."""
    table = _table(value)
    if not isinstance(table, dict):
        return list(enumerate(table))
    return [(key if _is_name(key) else Nth(n), item) for n, (key, item) in enumerate(list(dict.items(table)))]


def size(container: Any) -> int:
    return next(base.__len__(container) for base in CONTAINERS if issubclass(type(container), base))


def follow(value: Any, keys: tuple[Key, ...]) -> Any:
    """None where the path has come to an end."""
    for key in keys:
        table = _table(value)
        if isinstance(table, dict) and not isinstance(key, Nth):
            value = dict.get(table, key)
            continue
        items = list(dict.values(table)) if isinstance(table, dict) else table
        place = key.place if isinstance(key, Nth) else key
        value = items[place] if isinstance(place, int) and 0 <= place < len(items) else None
    return value


def variables(frame: types.FrameType) -> dict[str, Any]:
    code, snapshot = frame.f_code, frame.f_locals
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return snapshot if type(snapshot) is dict else {}
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and so whatever the script deletes next. One that the script
    # holds too, from `locals()`, must stay as it is.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def _is_name(key: Any) -> bool:
    return type(key) is str or (type(key) is int and abs(key) < _LARGEST_KEY)


def _table(value: Any) -> Table:
    kind = type(value)
    if kind is list or kind is tuple or issubclass(kind, dict):
        return value  # type: ignore[no-any-return]
    for base in (list, tuple, collections.deque):
        if issubclass(kind, base):
            return list(base.__iter__(value))
    if kind is types.FunctionType:
        return _captured(value)
    if kind is types.MethodType:
        return {"__self__": value.__self__}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, **value.keywords}
    if issubclass(kind, type):
        return dict(type.__dict__["__dict__"].__get__(value))
    own, slots = _descriptors(kind)
    table: dict[str, Any] = own.__get__(value) if own else {}
    if slots:
        table = dict(table)
        for slot in slots:
            with contextlib.suppress(AttributeError):
                table[slot.__name__] = slot.__get__(value)
    return table


@_for_each_type
def _descriptors(kind: type) -> tuple[Any, list[Any]]:
    """The interpreter's own ways to an instance's dictionary and slots, which a class cannot override."""
    built_in = (types.GetSetDescriptorType, types.MemberDescriptorType)
    own = next((found for base in kind.__mro__ if type(found := vars(base).get("__dict__")) in built_in), None)
    members = [member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values()]
    return own, [member for member in members if type(member) is types.MemberDescriptorType]


def _captured(function: types.FunctionType) -> dict[str, Any]:
    code = function.__code__
    found = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return {**found, **vars(function)}
