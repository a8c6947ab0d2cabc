"""A weak mapping by identity, for look-ups that happen in every step. torch's own builds a key each time."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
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

    def pop(self, key: object) -> T | None:
        self._watchers.pop(id(key), None)
        return self._values.pop(id(key), None)

    def items(self) -> list[tuple[Any, T]]:
        """Oldest first."""
        values = self._values.copy()
        keys = ((reference(), number) for number, reference in self._watchers.copy().items() if number in values)
        return [(key, values[number]) for key, number in keys if key is not None]

    def values(self) -> list[T]:
        # A copy is made in one go, so no key can die in the middle of it.
        return list(self._values.copy().values())


_serials: ByIdentity[int] = ByIdentity()
_next_serial = itertools.count()


def serial(thing: object) -> int:
    """Like `id`, but never used again for another object."""
    if thing not in _serials:
        _serials[thing] = next(_next_serial)
    return _serials[thing]


def by_class(ask: Callable[[type], T]) -> Callable[[Hashable], T]:
    """A cache that lets classes go: one that a function defines can hold a model or a data set in its closures."""
    answers: ByIdentity[T] = ByIdentity()

    @functools.wraps(ask)
    def cached(kind: Any) -> T:
        try:
            return answers._values[id(kind)]
        except KeyError:
            answer = answers[kind] = ask(kind)
            return answer

    return cached
