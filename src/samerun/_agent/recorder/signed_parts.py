"""The parts of a step's signature: the plain values of models, optimizers and data sets. No tensor is read."""

import enum
import functools
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from samerun._agent import frameworks
from samerun._agent.loop.loaders import is_a_frameworks
from samerun._agent.loop.models import Model, is_metric
from samerun._agent.recorder.changes import Signature
from samerun._tensors.access import address

_LONGEST_SEQUENCE = 4
_DEEPEST = 8
_MOST_MEMBERS = 32
_MOST_OBJECTS = 256
_PLAIN = frozenset({bool, int, float, str, type(None)})
_OF_EVERY_MODULE = frozenset({*vars(nn.Module()), *frameworks.every(lambda one: one.bookkeeping)})

_NOT_SETTINGS = frozenset({"params", "lr", "param_names"})


@functools.cache
def _is_scalar(kind: type) -> bool:
    return kind in _PLAIN or issubclass(kind, numbers.Number | enum.Enum)


def among(members: Mapping[Any, Any], but: frozenset[str] = frozenset()) -> dict[Any, Hashable]:
    """A short sequence of them counts too, such as a size."""
    found: dict[Any, Hashable] = {}
    for name in members.keys() - but:
        kind = type(value := members[name])
        if kind in _PLAIN or _is_scalar(kind):  # type: ignore[arg-type]
            found[name] = value if value == value else "nan"
        elif (kind is tuple or kind is list) and _is_short(value):
            found[name] = tuple(value)
    return found


def _is_short(values: Sequence[Any]) -> bool:
    return 0 < len(values) <= _LONGEST_SEQUENCE and all(map(_is_scalar, map(type, values)))


def of_module(module: nn.Module) -> dict[str, Hashable]:
    return among(vars(module), _OF_EVERY_MODULE)


def within(*roots: Any) -> list[tuple[str, dict[str, Hashable]]]:
    """The kinds and the values of these objects and of those that they hold, as a data set holds its transforms."""
    found: list[tuple[str, dict[str, Hashable]]] = []
    level, seen = list(roots), set()
    for _ in range(_DEEPEST):
        owners, level = level, []
        for owner in owners:
            if id(owner) not in seen and len(found) < _MOST_OBJECTS:
                seen.add(id(owner))
                members = _members(owner)
                # A framework's wrapper of a stream counts the epochs.
                own = {} if is_a_frameworks(owner) else among(members, _OF_EVERY_MODULE)
                found.append((owner.__qualname__ if type(owner) is FunctionType else type(owner).__name__, own))
                level += _held(members)
    return found


def _members(owner: Any) -> Mapping[str, Any]:
    if isinstance(owner, functools.partial):
        return {**owner.keywords, "func": owner.func, "args": owner.args}
    if isinstance(owner, MethodType):
        return {"self": owner.__self__, "func": owner.__func__}
    members: Mapping[str, Any] = vars(owner) if _has_members(type(owner)) else {}  # type: ignore[arg-type]
    return {**members, **owner._modules} if isinstance(owner, nn.Module) else members


@functools.cache
def _has_members(kind: type) -> bool:
    is_data = issubclass(kind, Tensor | ModuleType | type | dict) or kind.__module__.startswith(("pandas.", "logging"))
    return kind.__dictoffset__ != 0 and not is_data and not _is_scalar(kind)


def _held(members: Mapping[str, Any]) -> Iterator[Any]:
    for value in list(members.values()):
        is_short = type(value) in (list, tuple) and len(value) <= _MOST_MEMBERS
        for member in value if is_short else (value,):
            if _has_members(type(member)) or type(member) is MethodType:  # type: ignore[arg-type]
                yield member


def modes(module: nn.Module) -> tuple[bool, ...]:
    found, seen = [module], {id(module)}
    for parent in found:
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return tuple([part.training for part in found])


def of_model(model: Model, held: set[int]) -> Signature:
    """`held` are the ids of the optimizer's tensors."""
    signature: Signature = {}
    named: list[tuple[tuple[str, str], Tensor]] = []
    for path, module in model.modules():
        if not is_metric(type(module)):
            what = f"attribute {model.name}.{path}" if path else f"attribute {model.name}"
            signature[what, model.key] = of_module(module)
        named += [((path, name), tensor) for name, tensor in module._parameters.items() if tensor is not None]
    signature["frozen", model.key] = [name for name, tensor in named if not tensor.requires_grad]
    signature["held", model.key] = [name for name, tensor in named if id(tensor) not in held]
    signature["ties", model.key] = [_alike(named, [place(t) for _, t in named]) for place in (id, address)]
    return signature


def _alike(named: list[tuple[tuple[str, str], Tensor]], places: list[int]) -> list[Hashable]:
    if len(set(places)) == len(places):
        return []
    firsts: dict[int, Hashable] = {}
    pairs = [(name, firsts.setdefault(place, name)) for (name, _), place in zip(named, places, strict=True)]
    return [(name, first) for name, first in pairs if name != first]


def of_optimizer(optimizer: Optimizer) -> Signature:
    groups = optimizer.param_groups
    signature: Signature = {("optimizer", n): among(group, _NOT_SETTINGS) for n, group in enumerate(groups)}
    signature["optimizer.groups", None] = len(groups)
    signature["held", None] = sum(len(group["params"]) for group in groups)
    return signature


def state_of(optimizer: Optimizer) -> list[Hashable]:
    """What stays as it is from the end of one step to the start of the next, unless the state is reset."""
    marks: list[Hashable] = [id(optimizer.state)]
    for state in optimizer.state.values():
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, Tensor):
                marks += id(value), 0 if value.is_inference() else value._version
            elif type(value) is int:
                marks.append(value)
    return marks
