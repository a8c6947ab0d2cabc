"""A weak mapping by identity, for look-ups that happen in every step. torch's own builds a key each time."""

import weakref
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    def __init__(self) -> None:
        self._values: dict[int, T] = {}
        self._watchers: dict[int, weakref.ref[Any]] = {}

    def __getitem__(self, key: object) -> T:
        return self._values[id(key)]

    def __setitem__(self, key: object, value: T) -> None:
        number, values, watchers = id(key), self._values, self._watchers
        watchers[number] = weakref.ref(key, lambda _: (values.pop(number, None), watchers.pop(number, None)))
        values[number] = value

    def __contains__(self, key: object) -> bool:
        return id(key) in self._values

    def get(self, key: object) -> T | None:
        return self._values.get(id(key))

    def values(self) -> list[T]:
        return list(self._values.values())
