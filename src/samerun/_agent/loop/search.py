"""Walks from the script's frames to the tensors, modules and loss scalers that it can reach, and notes the ways."""

import collections
import dis
import functools
import re
import sys
import types
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from samerun._agent import frameworks
from samerun._agent.frameworks import xla
from samerun._agent.loop import heap, models
from samerun._agent.loop.heap import Key, Nth
from samerun._agent.user_code import Frame, Stack, is_installed, is_standard_library, is_users, is_users_file

_MOST_OBJECTS = 20_000
_DEEPEST = 8
# A longer container is data or a log, and so are all but the first few objects in a shorter one.
_LONGEST = 8192
_MOST_OBJECTS_IN_ONE = 64
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_NOT_SEARCHED = frozenset(
    {
        *("torch:Dataset", "torch:DataLoader", "torch:Sampler", "torch:_BaseDataLoaderIter", "torch:Optimizer"),
        "torch:LRScheduler",
        *frameworks.every(lambda one: (*one.data_holders, *one.metrics)),
    }
)
_TRAINERS = frameworks.every(lambda one: one.packages if one.holds_the_model else ())
_CALLBACKS = frozenset(frameworks.every(lambda one: one.callbacks))
_OPAQUE_PACKAGES = frozenset({"numpy", "pandas", "samerun", "torch", xla.PACKAGE})
_PLAIN_HOLDERS = (types.SimpleNamespace, types.MethodType, functools.partial)
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_WRAPPER_PREFIX = re.compile(rf"(?<![^.])({'|'.join(sorted(models.WRAPPED_ATTRIBUTES))})\.")

Owner = Literal["user", "library", "opaque"]
# A function on the stack, a Python module's variables, or a torch module.
Anchor = types.CodeType | dict[str, Any] | weakref.ref[nn.Module]


class Way(NamedTuple):
    """How to reach something again. It keeps nothing alive."""

    anchor: Anchor
    keys: tuple[Key, ...]
    # None for the module that is the anchor, whose name is not known yet.
    holder: str | None
    path: str
    # The last variable or attribute on the way.
    variable: str
    is_users: bool
    # Where to look for the lines: the variable that the way starts with, and the last attribute of a user's class.
    start: tuple[tuple[types.CodeType, ...], str] | None = None
    attribute: tuple[type, str] | None = None

    def stack(self) -> Stack:
        inner = of_attribute(*self.attribute) if self.attribute else ()
        if isinstance(self.anchor, weakref.ref) and (module := self.anchor()) is not None:
            return inner + models.built_at(module)
        return inner + (of_variable(*self.start) if self.start else ())


@dataclass
class Found:
    """Holds on to what it lists, so it must not outlive the search."""

    # Containers and objects, with the tensors that are directly in them.
    collections: list[tuple[Way, list[Tensor]]] = field(default_factory=list)
    # Each with the number of tensors in its container, or 1 if it has a name of its own.
    tensors: list[tuple[Way, Tensor, int]] = field(default_factory=list)
    scalers: list[Way] = field(default_factory=list)
    # A checkpoint's dictionary would otherwise lead to it.
    optimizer_state: list[Tensor] = field(default_factory=list)
    # By id: the variable that holds it, or holds a module that it is part of.
    modules: dict[int, str] = field(default_factory=dict)


class Follower:
    """Follows ways from the frames that are on the stack now."""

    def __init__(self) -> None:
        self._frames = {id(frame.f_code): frame for frame in reversed(_stack())}
        self._variables: dict[int, dict[str, Any]] = {}

    def __call__(self, way: Way) -> Any:
        if isinstance(way.anchor, weakref.ref):
            return heap.follow(way.anchor(), way.keys)
        if isinstance(way.anchor, dict):
            return heap.follow(way.anchor, way.keys)
        code = id(way.anchor)
        if code not in self._variables:
            self._variables[code] = heap.variables(self._frames[code]) if code in self._frames else {}
        return heap.follow(self._variables[code], way.keys)


def extended(path: str, container: Any, key: Key) -> str:
    if isinstance(key, Nth):
        return f"{path}[{key.place}]"
    if isinstance(key, int):
        return f"{path}[{key}]"
    if issubclass(type(container), dict):
        return f"{path}[{_WRAPPER_PREFIX.sub('', key)!r}]"
    if key in ("__self__", "__wrapped__"):
        return path
    return f"{path}.{key}" if path else key


class Search:
    """Breadth first and from the outermost frame, so that a thing gets its shortest name wherever the search starts."""

    def __init__(self) -> None:
        self.found = Found()
        self._seen: dict[int, Any] = {}
        self._queue: collections.deque[tuple[Way, Any]] = collections.deque()
        self._codes: tuple[types.CodeType, ...] = ()

    def from_frames(self) -> None:
        frames = _stack()
        own = [frame for frame in frames if is_users(frame)]
        self._codes = tuple(frame.f_code for frame in own)
        for frame in own:
            self._add_globals(frame.f_globals)
            if frame.f_code.co_name != "<module>":
                self._add_variables(frame.f_code, heap.variables(frame), (frame.f_code,))
        self._run()
        # As in `Trainer(...).fit(model)`, which leaves the trainer in no variable of the user's.
        for frame in frames:
            if str(frame.f_globals.get("__name__")).partition(".")[0] in _TRAINERS:
                trainer = heap.variables(frame).get("self")
                self._add(Way(frame.f_code, ("self",), type(trainer).__name__, "", "", is_users=False), trainer)
        self._run()

    def from_modules(self, modules: list[nn.Module]) -> None:
        for module in modules:
            self._add_module(module, "")
        self._run()

    def _add_globals(self, names: dict[str, Any]) -> None:
        if id(names) not in self._seen:
            self._seen[id(names)] = names
            file = names.get("__file__")
            self._add_variables(names, names, tuple(code for code in self._codes if code.co_filename == file))

    def _add_variables(self, anchor: Anchor, names: dict[str, Any], codes: tuple[types.CodeType, ...]) -> None:
        for name, value in heap.entries(names):
            if isinstance(name, str) and not name.startswith("__") and type(value) not in _ATOMS:
                self._add(Way(anchor, (name,), "script", name, name, is_users=True, start=(codes, name)), value)

    def _add(self, way: Way, value: Any, company: int = 1) -> None:
        kind = type(value)
        if issubclass(kind, Tensor):
            self.found.tensors.append((way, value, company))
        elif issubclass(kind, nn.Module):
            self._add_module(value, way.variable)
        elif id(value) not in self._seen and len(self._seen) < _MOST_OBJECTS:
            self._seen[id(value)] = value
            if "torch:GradScaler" in heap.ancestry(kind):
                self.found.scalers.append(way)
            elif "torch:Optimizer" in heap.ancestry(kind):
                self.found.optimizer_state += _state_of(value)
            elif len(way.keys) < _DEEPEST and _NOT_SEARCHED.isdisjoint(heap.ancestry(kind)):
                self._queue.append((way, value))

    def _add_module(self, module: nn.Module, variable: str) -> None:
        if id(module) in self.found.modules or "_modules" not in vars(module):
            return
        self.found.modules[id(module)] = variable
        if models.unwrap(module) is module and _NOT_SEARCHED.isdisjoint(heap.ancestry(type(module))):
            self._queue.append((Way(weakref.ref(module), (), None, "", variable, is_users=True), module))
        for _, child in module._modules.items():
            if child is not None:
                self._add_module(child, variable)

    def _run(self) -> None:
        while self._queue:
            way, value = self._queue.popleft()
            kind = type(value)
            if issubclass(kind, heap.CONTAINERS):
                if heap.size(value) <= _LONGEST:
                    self._open(way, value, None)
            elif kind is types.ModuleType:
                if _owner_of_file(vars(value)) == "user" and not _is_installed(vars(value)):
                    self._add_globals(vars(value))
            elif kind is types.FunctionType:
                if _owner_of_file(value.__globals__) == "user":
                    if not _is_installed(value.__globals__):
                        self._add_globals(value.__globals__)
                    self._open(way, value, None)
                elif "__wrapped__" in vars(value):
                    self._add(way._replace(keys=(*way.keys, "__wrapped__")), vars(value)["__wrapped__"])
            elif issubclass(kind, type):
                if _owner(value) == "user":
                    self._open(way, value, None)
            elif issubclass(kind, _PLAIN_HOLDERS) or "argparse:Namespace" in heap.ancestry(kind):
                self._open(way, value, None)
            elif (owner := _owner(kind)) != "opaque" or issubclass(kind, nn.Module):
                self._open(way, value, owner)

    def _open(self, way: Way, value: Any, owner: Owner | None) -> None:
        kind = type(value)
        is_container, is_module = issubclass(kind, heap.CONTAINERS), issubclass(kind, nn.Module)
        # A callback's place in a trainer's list depends on the setup.
        if not way.is_users and (owner == "user" or not _CALLBACKS.isdisjoint(heap.ancestry(kind))):
            way = way._replace(holder=kind.__name__, path="")
        if owner and not is_module:
            way = way._replace(is_users=owner == "user")
        items = [(key, item) for key, item in heap.entries(value) if type(item) not in _ATOMS]
        if is_module:
            items = [(key, item) for key, item in items if key not in _MODULE_TABLES]
        tensors = [item for _, item in items if heap.is_tensor(item)]
        if tensors and not is_module:
            self.found.collections.append((way, tensors))
        if is_container and len(items) - len(tensors) > _MOST_OBJECTS_IN_ONE:
            items = items[:_MOST_OBJECTS_IN_ONE]
        for key, item in items:
            onward = way._replace(keys=(*way.keys, key), path=extended(way.path, value, key))
            if is_container:
                onward = onward._replace(variable=extended(way.variable, value, key))
            elif isinstance(key, str):
                onward = onward._replace(variable=key, attribute=(kind, key) if owner == "user" else way.attribute)
            self._add(onward, item, len(tensors) if is_container else 1)


def _state_of(optimizer: Any) -> list[Tensor]:
    """Frameworks' wrappers and ZeroRedundancyOptimizer keep the real optimizer in an attribute."""
    tables = [heap.follow(optimizer, (*inner, "state")) for inner in ((), ("optimizer",), ("_optimizer",), ("optim",))]
    states = [own for table in tables for _, own in heap.entries(table)]
    return [value for own in states for _, value in heap.entries(own) if heap.is_tensor(value)]


def _stack() -> list[types.FrameType]:
    """Outermost first. Without this package's frames, which would be in a cycle with whatever holds the list."""
    return [frame for frame in _frames() if not str(frame.f_globals.get("__name__")).startswith(str(__package__))][::-1]


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _owner(kind: type) -> Owner:
    name = vars(kind).get("__module__")
    module = sys.modules.get(name) if type(name) is str else None
    if name in ("__main__", "__mp_main__"):
        return "user"
    return _owner_of_file(vars(module)) if type(module) is types.ModuleType else "library" if module else "opaque"


def _owner_of_file(names: dict[str, Any]) -> Owner:
    file, module = names.get("__file__"), names.get("__name__")
    if module in ("__main__", "__mp_main__"):
        return "user"
    return _classified(file, module) if type(file) is str and type(module) is str else "opaque"


def _is_installed(names: dict[str, Any]) -> bool:
    """Of a library that is run with -m, only the modules on the stack are searched. The others lead to all of it."""
    return is_installed(names.get("__file__") or "")


@functools.cache
def _classified(file: str, module: str) -> Owner:
    if is_users_file(file, module):
        return "user"
    return "opaque" if module.partition(".")[0] in _OPAQUE_PACKAGES or is_standard_library(file) else "library"


def of_variable(codes: tuple[CodeType, ...], name: str) -> Stack:
    return next((stack for code in codes if (stack := _stores(code).get(name))), ())


def of_attribute(kind: type, name: str) -> Stack:
    methods = [method for base in kind.__mro__ for method in vars(base).values() if type(method) is FunctionType]
    methods.sort(key=lambda method: method.__name__ != "__init__")
    own = (method.__code__ for method in methods if is_users_file(method.__code__.co_filename, method.__module__ or ""))
    return of_variable(tuple(own), f".{name}")


@functools.lru_cache(maxsize=256)
def _stores(code: CodeType) -> dict[str, Stack]:
    """Attributes are listed with a dot before their names."""
    file, line = str(Path(code.co_filename).absolute()), code.co_firstlineno
    starts = dict(dis.findlinestarts(code))
    found: dict[str, Stack] = {}
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname.startswith("STORE_"):
            # From Python 3.13 on, one instruction may store two variables, or store one and load another.
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            for name in names[: instruction.opname.count("STORE_")]:
                key = f".{name}" if instruction.opname == "STORE_ATTR" else name
                found.setdefault(key, (Frame(file, line, code.co_name),))
    return found
