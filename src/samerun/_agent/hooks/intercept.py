"""The one ordered interception layer.

A handler is called as `handler(call, *args, **kwargs)` in place of its target, and goes on to the next
layer, and at last to the target, through `call`. However many layers want a target, it is wrapped once.
"""

import contextlib
import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

from samerun._agent.hooks.imports import when_imported

Call = Callable[..., Any]
Handler = Callable[..., Any]


class Layer(enum.IntEnum):
    """From the script's side to the library's."""

    SKIM = enum.auto()
    RECORDER = enum.auto()
    REPLAY = enum.auto()
    REMEDY = enum.auto()
    PRECISION = enum.auto()
    STAND_IN = enum.auto()
    MODEL_SIZE = enum.auto()
    SANDBOX = enum.auto()
    # What only adds to a report's words, so that no proof rests on it.
    DESCRIPTION = enum.auto()


class Chain:
    """The handlers around one function, outermost first."""

    def __init__(self, original: Call) -> None:
        self.original = self.entry = original
        self._handlers: list[tuple[Layer, Handler]] = []

    def add(self, layer: Layer, handler: Handler) -> None:
        self._handlers.append((layer, handler))
        self._handlers.sort(key=lambda pair: pair[0])
        entry = self.original
        for _, outer in reversed(self._handlers):
            entry = functools.partial(outer, entry)
        self.entry = entry


@dataclass
class Request:
    """`layer` is the first that asked for the target."""

    layer: Layer
    is_attached: bool = False


requests: dict[str, Request] = {}
# By the id of the wrapper, which is kept alive beside its chain.
_chains: dict[int, tuple[Call, Chain]] = {}
_replaced: dict[int, Call] = {}
_batches_open = 0
# For the modules in `_indexed`, by a function's id: the namespaces and names that hold it.
_aliases: dict[int, list[tuple[dict[str, Any], str]]] = {}
_indexed: set[str] = set()


def intercept(target: str, layer: Layer, handler: Handler) -> None:
    """Put `handler` around "package.module:function" or "package.module:Class.method".

    It takes effect when that module is imported. A target that the module lacks stays unattached in `requests`.
    """
    module, _, path = target.partition(":")
    request = requests.setdefault(target, Request(layer))

    def attach(loaded: ModuleType) -> None:
        if found := resolve(loaded, path):
            _attach(*found, layer, handler)
            request.is_attached = True

    when_imported(module, attach)


def resolve(module: ModuleType, path: str) -> tuple[Any, str, Any] | None:
    """The target's owner, its name there, and what it is now."""
    *parents, name = path.split(".")
    try:
        owner = functools.reduce(getattr, parents, module)
        return owner, name, inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    except AttributeError:
        return None


def original(function: Call) -> Call:
    """The function under all layers."""
    return _chains[id(function)][1].original if id(function) in _chains else function


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Share one search for `from module import function` aliases among many calls of `intercept`."""
    global _batches_open
    _batches_open += 1
    try:
        yield
    finally:
        _batches_open -= 1
        _rebind_aliases()


def _attach(owner: Any, name: str, current: Any, layer: Layer, handler: Handler) -> None:
    descriptor = type(current) if isinstance(current, staticmethod | classmethod) else None
    function = current.__func__ if descriptor else current
    descriptor = classmethod if isinstance(current, ClassMethodDescriptorType) else descriptor
    inherited = isinstance(owner, type) and name not in vars(owner)
    if id(function) not in _chains or inherited:
        wrapper = _wrap(function)
        if isinstance(owner, ModuleType):
            # Pickle finds a function by these names.
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
            _replaced[id(function)] = wrapper
            _keep_recognisable(function, wrapper)
        setattr(owner, name, descriptor(wrapper) if descriptor else wrapper)
        function = wrapper
    _chains[id(function)][1].add(layer, handler)
    _rebind_aliases()


def _wrap(function: Call) -> Call:
    chain = Chain(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return chain.entry(*args, **kwargs)

    _chains[id(wrapper)] = (wrapper, chain)
    return wrapper


def _keep_recognisable(function: Call, wrapper: Any) -> None:
    """TorchScript and `with torch.device(...)` know operators by identity. Other functions are scripted from source."""
    if wrapper.__module__ == "torch":
        constructors = importlib.import_module("torch.utils._device")._device_constructors()
        if function in constructors or wrapper in constructors:
            constructors.update((function, wrapper))
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins is None or not (getattr(function, "__module__", None) or "").startswith("torch"):
        return
    if operator := builtins._find_builtin(function):
        builtins._register_builtin(wrapper, operator)
    else:
        wrapper.__prepare_scriptable__ = lambda: function


def index_aliases() -> None:
    """In a warm parent. A fork that searched its modules itself would touch, and so copy, most of its memory."""
    # A lazy module may have got new names since.
    _indexed.clear()
    _aliases.clear()
    for name, names in _unindexed_modules():
        _indexed.add(name)
        for key, value in list(names.items()):
            if callable(value):
                _aliases.setdefault(id(value), []).append((names, key))


def _unindexed_modules() -> Iterator[tuple[str, dict[str, Any]]]:
    for name in sys.modules.keys() - _indexed:
        module = sys.modules.get(name)
        # samerun's own aliases are deliberate handles on the originals.
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "samerun":
            yield name, ModuleType.__getattribute__(module, "__dict__")


def _rebind_aliases() -> None:
    if _batches_open or not _replaced:
        return
    for identity, wrapper in _replaced.items():
        for names, key in _aliases.get(identity, ()):
            if id(names.get(key)) == identity:
                names[key] = wrapper
    for _, names in _unindexed_modules():
        if not _replaced.keys().isdisjoint(map(id, list(names.values()))):
            names.update({key: _replaced[id(value)] for key, value in list(names.items()) if id(value) in _replaced})
    _replaced.clear()
