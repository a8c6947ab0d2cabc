"""Which model a module belongs to, named alike on every rank and side however it is wrapped."""

import functools
import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from samerun.inject.frames import Stack, user_stack
from samerun.inject.intercept import Call, Layer, intercept
from samerun.loop.identity import ByIdentity
from samerun.loop.signals import PerReplica, position, thread

# Class name -> the attribute that holds what it wraps. By name, so that nothing is imported for it.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
}
WRAPPED_ATTRIBUTES = frozenset(_WRAPPERS.values())


class _Birth(NamedTuple):
    order: int
    stack: Stack
    parameters: dict[str, Stack]
    replica: str | None


class Held(NamedTuple):
    """A parameter or buffer, under its name without wrappers."""

    name: str
    tensor: Tensor
    module: nn.Module
    is_parameter: bool


class Model:
    """A module that is part of no other, and holds weights. `key` is the same wherever the script runs."""

    def __init__(self, root: nn.Module, key: str) -> None:
        self.root = root
        self.key = key
        self.name = type(root).__name__
        # The keys of its parts that were called before they were put into it, as is done to find a layer's width.
        self.absorbed: list[str] = []

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        return walk(self.root)

    def tensors(self) -> list[Held]:
        """Tied weights appear under each of their names."""
        return _held(self.root)


_births = WeakIdKeyDictionary()
_models: ByIdentity[Model | None] = ByIdentity()
_order = itertools.count()
_born_so_far = [0]
_roots: PerReplica[dict[int, Model]] = PerReplica(dict)


def built_at(module: nn.Module, parameter: str | None = None) -> Stack:
    birth: _Birth | None = _births.get(module)
    return () if birth is None else birth.parameters.get(parameter or "", birth.stack)


def known_models() -> list[Model]:
    return list(_roots().values())


def model_of(module: nn.Module) -> Model | None:
    """None for a module that holds no weights, such as a loss."""
    try:
        return _models[module]
    except KeyError:
        model = _models[module] = _adopt(module) if next(module.parameters(), None) is not None else None
        return model


def models_holding(tensors: list[Tensor]) -> list[Model]:
    wanted = set(map(id, tensors))
    owners = [m for m in living() if not wanted.isdisjoint(map(id, m._parameters.values()))]
    roots = {id(root): root for root in _roots_of(owners)}
    return [model for root in roots.values() if (model := model_of(root))]


def all_parameters() -> list[tuple[nn.Module, Tensor]]:
    """Of every module, called or not."""
    return [(module, tensor) for module in living() for tensor in module._parameters.values() if tensor is not None]


def birth_order(module: nn.Module) -> int:
    birth: _Birth | None = _births.get(module)
    return -1 if birth is None else birth.order


def births() -> int:
    """How many modules have been built."""
    return _born_so_far[0]


@functools.cache
def is_transparent(kind: type) -> bool:
    """Whether calls of this class depend on the setup: Lightning only calls its module under DDP."""
    return any(base.__name__ in _WRAPPERS or base.__name__ == "LightningModule" for base in kind.__mro__)


@functools.cache
def _wrapped_attribute(kind: type) -> str | None:
    return next((_WRAPPERS[base.__name__] for base in kind.__mro__ if base.__name__ in _WRAPPERS), None)


def unwrap(module: nn.Module) -> nn.Module:
    while (name := _wrapped_attribute(type(module))) and (inner := module._modules.get(name)) is not None:  # type: ignore[arg-type]
        module = inner
    return module


def walk(module: nn.Module, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, nn.Module]]:
    module = unwrap(module)
    if id(module) in above:
        return
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{name}.{key}" if name else key, (*above, id(module)))


def _held(root: nn.Module) -> list[Held]:
    return [
        Held(f"{name}.{key}" if name else key, tensor, module, table is module._parameters)
        for name, module in walk(root)
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if tensor is not None
    ]


def living() -> list[nn.Module]:
    """Oldest first. Garbage that has not been collected yet is among them."""
    own = [module for module, birth in list(_births.items()) if birth.replica in (None, thread.replica)]
    return [module for module in own if "_modules" in vars(module) and not is_replica(module)]


def is_replica(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_replica"))


def _roots_of(modules: list[nn.Module]) -> list[nn.Module]:
    # Newest first, so that the oldest parent wins: a slice of a Sequential is a later, passing one.
    parents = {id(child): parent for parent in reversed(living()) for _, child in parent._modules.items()}
    roots = []
    for module in modules:
        seen = {id(module)}
        while (parent := parents.get(id(module))) is not None and id(parent) not in seen:
            module = parent
            seen.add(id(module))
        roots.append(unwrap(module))
    return roots


def layout(root: nn.Module) -> str:
    names = sorted(held.name for held in _held(root) if held.is_parameter)
    return f"{zlib.crc32(' '.join(names).encode()):08x}"


def _adopt(module: nn.Module) -> Model:
    root, *others = _roots_of([module, *living()])
    if id(root) not in _roots():
        own = layout(root)
        born = {id(other): _births[other].order for other in others if other in _births}
        elders = {id(other): other for other in others if born.get(id(other), 0) < born.get(id(root), 0)}
        twins = sum(layout(elder) == own for elder in elders.values())
        _roots()[id(root)] = Model(root, f"{own}-{twins}")
        _absorb_parts(_roots()[id(root)])
    return _roots()[id(root)]


def _absorb_parts(model: Model) -> None:
    if position().backwards:
        return
    parts = [module for _, module in model.modules()]
    model.absorbed = [old.key for part in parts[1:] if (old := _roots().pop(id(part), None)) and old.key != model.key]
    for part in parts if model.absorbed else ():
        if _models.get(part) is not None:
            _models[part] = model


def _born(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not is_dynamo_compiling():
        _births[module] = _Birth(next(_order), user_stack(skip_constructors_of=module), {}, thread.replica)
        _born_so_far[0] = _births[module].order + 1
    return call(module, *args, **kwargs)


def _register_parameter(call: Call, module: nn.Module, /, name: str, param: Any) -> Any:
    if not is_dynamo_compiling() and module in _births and (stack := user_stack()):
        _births[module].parameters[name] = stack
    return call(module, name, param)


def install() -> None:
    intercept("torch.nn:Module.__init__", Layer.PROBE, _born)
    # A deep copy or an unpickled module never runs __init__.
    intercept("torch.nn:Module.__setstate__", Layer.PROBE, _born)
    intercept("torch.nn:Module.register_parameter", Layer.PROBE, _register_parameter)
