"""Which model a module belongs to, named alike on every rank and side however it is wrapped."""

import bisect
import collections
import gc
import itertools
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from samerun._agent import frameworks
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import flattened
from samerun._agent.loop.heap import ancestry
from samerun._agent.loop.identity import ByIdentity, by_class
from samerun._agent.loop.signals import PerReplica, position, thread
from samerun._agent.user_code import Stack, user_stack
from samerun._tensors.access import is_sharded

# Class name -> the attribute that holds what it wraps. By name, so that nothing is imported for it.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    **{name: attribute for framework in frameworks.ALL for name, attribute in framework.wrappers.items()},
}
_TRANSPARENT = frozenset({*_WRAPPERS, *frameworks.every(lambda one: one.uncalled_modules)})
_METRICS = frozenset(frameworks.every(lambda one: one.metrics))
WRAPPED_ATTRIBUTES = frozenset(_WRAPPERS.values())
_GONE = nn.Module()
_MOST_KEPT_VALUES = 1 << 25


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
    """A module that is part of no other, and holds weights. `key` is the same wherever the script runs.

    It does not keep the module alive. Once the script has dropped that, `root` is an empty module.
    """

    def __init__(self, root: nn.Module, key: str) -> None:
        self._root = weakref.ref(root)
        self.key = key
        self.name = type(root).__name__
        # The keys of its parts that were called before they were put into it, as is done to find a layer's width.
        self.absorbed: list[str] = []

    @property
    def root(self) -> nn.Module:
        root = self._root()
        return _GONE if root is None else root

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        return walk(self.root)

    def tensors(self) -> list[Held]:
        """Tied weights appear under each of their names."""
        return _held(self.root)


class _Known:
    def __init__(self) -> None:
        self.roots: ByIdentity[Model] = ByIdentity()
        # By layout, when each model was born. The dead count, so that no key depends on when garbage is collected.
        self.births: dict[str, list[int]] = collections.defaultdict(list)
        self.kept: list[nn.Module] | None = None
        self.newly_kept_values = 0


# torch's weak mapping asks each key for an attribute, which a wrapper that is still being built cannot answer.
_births: ByIdentity[_Birth] = ByIdentity()
_models: ByIdentity[Model | None] = ByIdentity()
# The keys of models that are a part of another run's, with that one's.
aliases: dict[str, str] = {}
_order = itertools.count()
_born_so_far = [0]
_known = PerReplica(_Known)


def built_at(module: nn.Module, parameter: str | None = None) -> Stack:
    birth = _births.get(module)
    return () if birth is None else birth.parameters.get(parameter or "", birth.stack)


def known_models() -> list[Model]:
    """Those that live. Garbage that has not been collected yet is among them."""
    return _known().roots.values()


def keep_alive() -> None:
    """For a check, which reads models after the script is done with them. A real job's are never kept."""
    if (known := _known()).kept is None:
        known.kept = [model.root for model in known_models()]
        known.newly_kept_values = sum(map(_size, known.kept))


def model_of(module: nn.Module) -> Model | None:
    """None for a module that holds no weights, such as a loss."""
    model = _models.get(module)
    # A part may outlive its model, as an encoder does after pretraining.
    if (module not in _models) if model is None else model.root is _GONE:
        model = _models[module] = _adopt(module) if next(module.parameters(), None) is not None else None
    return model


def models_holding(tensors: list[Tensor]) -> list[Model]:
    wanted = set(map(id, flattened.behind(tensors)))
    owners = [m for m in living() if not wanted.isdisjoint(map(id, flattened.parameters(m).values()))]
    roots = {id(root): root for root in _roots_of(owners)}
    return [model for root in roots.values() if (model := model_of(root))]


def all_parameters() -> list[tuple[nn.Module, Tensor]]:
    """Of every module, called or not."""
    tables = ((module, flattened.parameters(module)) for module in living())
    return [(module, tensor) for module, table in tables for tensor in table.values() if tensor is not None]


def birth_order(module: nn.Module) -> int:
    birth = _births.get(module)
    return -1 if birth is None else birth.order


def births() -> int:
    """How many modules have been built."""
    return _born_so_far[0]


@by_class
def is_transparent(kind: type) -> bool:
    """Whether calls of this class depend on the setup."""
    return any(base.__name__ in _TRANSPARENT for base in kind.__mro__)


def is_metric(kind: type) -> bool:
    """Such a module counts up for a report, and takes no part in training."""
    return not _METRICS.isdisjoint(ancestry(kind))


@by_class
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
        Held(f"{name}.{key}" if name else key, tensor, module, table is not module._buffers)
        for name, module in walk(root)
        for table in (flattened.parameters(module), module._buffers)
        for key, tensor in table.items()
        if tensor is not None
    ]


def living() -> list[nn.Module]:
    """Oldest first. Garbage that has not been collected yet is among them."""
    own = [module for module, birth in _births.items() if birth.replica in (None, thread.replica)]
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
    known = _known()
    _let_go_of_the_dropped(known)
    root, *others = _roots_of([module, *living()])
    if root not in known.roots:
        own, born = layout(root), birth_order(root)
        uncalled = {id(other): other for other in others if other not in known.roots and birth_order(other) < born}
        twins = bisect.bisect_left(known.births[own], born) + sum(layout(other) == own for other in uncalled.values())
        known.roots[root] = Model(root, aliases.get(key := f"{own}-{twins}", key))
        bisect.insort(known.births[own], born)
        _absorb_parts(known, known.roots[root])
        if known.kept is not None:
            known.kept.append(root)
            known.newly_kept_values += _size(root)
    return known.roots[root]


def _let_go_of_the_dropped(known: _Known) -> None:
    """Cross-validation may have memory for few models. Collecting here frees the same ones on every rank and side."""
    if known.newly_kept_values > _MOST_KEPT_VALUES:
        known.kept, known.newly_kept_values = None, 0
        gc.collect()
        known.kept = [model.root for model in known_models()]


def _size(root: nn.Module) -> int:
    return sum(held.tensor.numel() for held in _held(root) if not nn.parameter.is_lazy(held.tensor))


def _absorb_parts(known: _Known, model: Model) -> None:
    if position().backwards:
        return
    parts = [module for _, module in model.modules()]
    for part in parts[1:]:
        if old := known.roots.pop(part):
            known.births[old.key.partition("-")[0]].remove(birth_order(part))
            model.absorbed += [old.key] * (old.key != model.key)
    for part in parts if model.absorbed else ():
        if _models.get(part) is not None:
            _models[part] = model


def _born(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not is_dynamo_compiling() and not thread.sketching:
        _births[module] = _Birth(next(_order), user_stack(skip_constructors_of=module), {}, thread.replica)
        _born_so_far[0] = _births[module].order + 1
    return call(module, *args, **kwargs)


def _register_parameter(call: Call, module: nn.Module, /, name: str, param: Any) -> Any:
    if not is_dynamo_compiling() and module in _births and not is_sharded(param) and (stack := user_stack()):
        _births[module].parameters[name] = stack
    return call(module, name, param)


def install() -> None:
    intercept("torch.nn:Module.__init__", Layer.RECORDER, _born)
    # A deep copy or an unpickled module never runs __init__.
    intercept("torch.nn:Module.__setstate__", Layer.RECORDER, _born)
    intercept("torch.nn:Module.register_parameter", Layer.RECORDER, _register_parameter)
