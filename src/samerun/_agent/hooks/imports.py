"""Run code as soon as a module has been imported, without importing it first."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
# Python still counts these as being imported while their callbacks run.
_executed: set[str] = set()


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(module)` once `name` has been executed: now, if it already has been."""
    if name in sys.modules and name not in _waiting:
        spec = getattr(sys.modules[name], "__spec__", None)
        if name in _executed or type(spec) is not ModuleSpec or not getattr(spec, "_initializing", False):
            callback(sys.modules[name])
            return
        spec.__class__ = _HalfImported
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _waiting.setdefault(name, []).append(callback)


def _notify(name: str, module: ModuleType) -> None:
    _executed.add(name)
    for callback in _waiting.pop(name, []):
        callback(sys.modules.get(name, module))


class _HalfImported(ModuleSpec):
    """Of a module whose own `import torch` has set samerun off, and which has yet to define its functions."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # The import system's last act, whether or not the import succeeded.
        if name == "_initializing" and not value:
            super().__setattr__("__class__", ModuleSpec)
            if self.name in sys.modules:
                _notify(self.name, sys.modules[self.name])


class _NotifyingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _notify(name, module)


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
        return spec


_finder = _Finder()
