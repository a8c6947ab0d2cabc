"""The tensors that outlive a step and that no optimizer holds, named alike on every rank and side.

The heap is searched in a few steps. In the others, only the ways that were found then are followed again.
"""

import weakref
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from samerun._agent.loop import batches, flattened, heap, models, steps
from samerun._agent.loop.module_names import Census, holds_tensors, parameters_of
from samerun._agent.loop.search import Follower, Found, Search, Way, extended
from samerun._agent.loop.signals import PerReplica, position
from samerun._agent.loop.weight_copies import Shapes, groups_of, points_along
from samerun._agent.user_code import Stack
from samerun._tensors.access import is_readable, local
from samerun._tensors.pieces import Piece

Kind = Literal["buffer", "weight", "copy", "scale", "loose"]

_MOST_STEPS_BETWEEN_SEARCHES = 256
# For searches that a new pass or module asks for: a script may begin one, or build one, in every step.
_STEPS_FOR_ONE_SEARCH = 32
_FREE_SEARCHES = 8
_MOST_LOOSE = 128
_MOST_LOOSE_TOGETHER = 16
_MOST_LOOSE_VALUES = 1 << 22


class Kept(NamedTuple):
    # "<model key>/<name>" for a module's tensors, else "<holder>/<path>", such as "script/shadow[3]".
    name: str
    tensor: Tensor
    kind: Kind
    # Where its module was built, or where its variable is assigned. It may be empty.
    stack: Stack
    # The module that holds it directly.
    module: nn.Module | None


class _Lead(NamedTuple):
    """Leads to a tensor, a loss scaler, or a collection of tensors."""

    way: Way
    name: str
    kind: Kind
    stack: Stack
    # The members of a collection that share their memory with the model.
    aliases: frozenset[heap.Key] = frozenset()


class _Memory:
    def __init__(self) -> None:
        self.census = Census()
        self.leads: list[_Lead] = []
        # Tensors that are trained outside any module.
        self.bare_weights: list[Way] = []
        self.held: Collection[int] = ()
        self.searched_at = -1
        self.births = 0
        self.has_flat_copy = False
        self.searches_for_modules = 0
        self.source: int | None = None
        self.steps_after_new_pass: list[int] = []


_memory = PerReplica(_Memory)


def kept(held: Collection[int], *, afresh: bool = False) -> list[Kept]:
    """Each tensor once, in a stable order. `held`: the ids of the tensors that optimizers hold.

    Call it with the script's frames on the stack. `afresh` searches the heap whatever the step.
    """
    memory, step = _memory(), position().steps
    memory.held = held
    models.keep_alive()
    # A subclass of Tensor could run the user's code for a mere shape.
    with torch._C.DisableTorchFunction():
        if afresh or _is_due(memory, step):
            memory.searched_at = step
            _remember(memory, _search(memory, held), held)
        elif _has_new_module(memory, step):
            # This may happen on one rank alone, so it must not change what else is known.
            _search(memory, held)
        memory.births = models.births()
        by_id: dict[int, Kept] = {}
        for one in (*_in_modules(memory), *_outside_modules(memory)):
            if id(one.tensor) not in held and is_readable(one.tensor):
                by_id.setdefault(id(one.tensor), one)
    return list(by_id.values())


def follows_weights(copies: list[Kept]) -> set[str]:
    """The names of the copies whose collection points the way of the weights, unlike a buffer of gradients.

    This reads values, on a lazy device too. Call it in the step in which `kept` gave them.
    """
    memory = _memory()
    collections: dict[str, list[Kept]] = {}
    names = sorted((lead.name for lead in memory.leads if lead.kind == "copy"), key=len, reverse=True)
    for one in copies:
        if one.kind == "copy":
            within = (name for name in names if one.name.startswith((f"{name}[", f"{name}.")))
            collections.setdefault(next(within, one.name), []).append(one)
    groups = groups_of(_weights_by_model(memory), memory.held) if collections else []
    with torch.no_grad():
        following = [own for own in collections.values() if points_along([one.tensor for one in own], groups)]
    return {one.name for own in following for one in own}


def _is_due(memory: _Memory, step: int) -> bool:
    """In steps 0, 1, 2, 4, 8 and so on, and after a pass's first step; or as soon after as there is a call."""
    doubling = 1 << step.bit_length() >> 1
    passes = [after for after in memory.steps_after_new_pass[-2:] if after <= step]
    latest = max(doubling, step - step % _MOST_STEPS_BETWEEN_SEARCHES, *passes)
    return latest == step or latest > memory.searched_at


def _has_new_module(memory: _Memory, step: int) -> bool:
    if models.births() == memory.births or memory.searches_for_modules >= _FREE_SEARCHES + step / _STEPS_FOR_ONE_SEARCH:
        return False
    found = any(models.birth_order(module) >= memory.births and holds_tensors(module) for module in models.living())
    memory.searches_for_modules += found
    return found


def _search(memory: _Memory, held: Collection[int]) -> Found:
    search = Search()
    search.from_frames()
    search.from_modules(memory.census.out_of_reach(search.found.modules, held))
    memory.census.take(search.found.modules, held)
    return search.found


def _remember(memory: _Memory, found: Found, held: Collection[int]) -> None:
    members = [(member, module) for member in memory.census.members if (module := member.module()) is not None]
    modules = {id(module): member for member, module in reversed(members)}
    tables = [table for _, module in members for table in (module._parameters, module._buffers)]
    in_modules = [tensor for table in tables for tensor in table.values() if tensor is not None and is_readable(tensor)]
    taken = set(map(id, in_modules))
    bare = {id(t): (way, t) for way, t, _ in found.tensors if id(t) in held and id(t) not in taken}
    memory.bare_weights = [way for way, _ in bare.values()]
    groups = groups_of(_weights_by_model(memory), held)
    shapes = Shapes(groups, in_modules + [tensor for _, tensor in bare.values()], found.optimizer_state)
    leads: dict[str, _Lead] = {}

    def add(way: Way, kind: Kind, name: str = "", aliases: frozenset[heap.Key] = frozenset()) -> None:
        if way.holder is not None:
            name = name or f"{way.holder}/{way.path}"
        elif isinstance(way.anchor, weakref.ref) and id(way.anchor()) in modules:
            member = modules[id(way.anchor())]
            name = name or f"{member.key}/{member.prefix}{way.path}"
        else:
            return
        name = next(free for n in range(len(leads) + 1) if (free := f"{name}#{n + 1}" if n else name) not in leads)
        leads[name] = _Lead(way, name, kind, way.stack(), aliases)

    follow = Follower()
    for way in found.scalers:
        add(way, "scale", "GradScaler")
    for way, tensors in found.collections:
        own = [tensor for tensor in tensors if not shapes.aliased_by(tensor)]
        if not taken.issuperset(map(id, own)) and shapes.fit(tensors):
            add(
                way,
                "copy",
                aliases=frozenset(key for key, tensor in _members(follow(way)) if shapes.aliased_by(tensor)),
            )
            taken.update(map(id, tensors))
    memory.has_flat_copy = memory.has_flat_copy or _has_flat_copy(found, groups, shapes)
    loose = 0
    for way, tensor, company in found.tensors:
        if id(tensor) in taken or not is_readable(tensor) or shapes.aliased_by(tensor):
            continue
        if shapes.fit_flat(tensor) and company <= _MOST_LOOSE_TOGETHER:
            add(way, "copy")
            taken.add(id(tensor))
        elif way.is_users and company <= _MOST_LOOSE_TOGETHER and loose < _MOST_LOOSE and _is_loose(tensor):
            add(way, "loose")
            taken.add(id(tensor))
            loose += 1
    memory.leads = sorted(leads.values(), key=lambda lead: (lead.kind == "loose", lead.name))


def has_flat_copy() -> bool:
    """Whether the script keeps a copy of this rank's flattened shards, which cannot be read by name."""
    return _memory().has_flat_copy


def _has_flat_copy(found: Found, groups: list[list[Tensor]], shapes: Shapes) -> bool:
    shards = [[local(tensor) for tensor in group] for group in groups if any(type(t) is Piece for t in group)]
    storages = {heap.storage_of(shard) for group in shards for shard in group}
    sizes = {sum(map(Tensor.numel, group)) for group in shards}
    for way, tensors in found.collections if shards else ():
        own = [t for t in tensors if not shapes.aliased_by(t) and heap.storage_of(t) not in storages and t.dim() == 1]
        values = sum(tensor.numel() for tensor in own if tensor.is_floating_point())
        # A flat parameter is padded.
        if way.is_users and values and any(size <= values <= size + 16 * len(own) for size in sizes):
            return True
    return False


def _is_loose(tensor: Tensor) -> bool:
    is_plain = is_readable(tensor) and tensor.is_floating_point() and not tensor.requires_grad
    return is_plain and 0 < tensor.numel() <= _MOST_LOOSE_VALUES


def _weights_by_model(memory: _Memory) -> list[list[Tensor]]:
    by_key: dict[str, dict[int, Tensor]] = {}
    for member in memory.census.members:
        if (module := member.module()) is not None:
            by_key.setdefault(member.key, {}).update({id(t): t for t in parameters_of(module) if is_readable(t)})
    bare = [tensor for tensor in map(Follower(), memory.bare_weights) if heap.is_tensor(tensor)]
    return [*(list(weights.values()) for weights in by_key.values()), bare]


def _in_modules(memory: _Memory) -> Iterator[Kept]:
    for reference, key, prefix in memory.census.members:
        if (module := reference()) is None:
            continue
        for name, weight in flattened.parameters(module).items():
            if weight is not None and id(weight) not in memory.held:
                yield Kept(f"{key}/{prefix}{name}", weight, "weight", models.built_at(module), module)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                yield Kept(f"{key}/{prefix}{name}", buffer, "buffer", models.built_at(module), module)


def _outside_modules(memory: _Memory) -> Iterator[Kept]:
    follow = Follower()
    for way, name, kind, stack, aliases in memory.leads:
        value = follow(way)
        if heap.is_tensor(value):
            if kind == "copy" or (kind == "loose" and _is_loose(value)):
                is_attribute = isinstance(way.anchor, weakref.ref) and len(way.keys) == 1
                yield Kept(name, value, kind, stack, way.anchor() if is_attribute else None)  # type: ignore[operator]
        elif kind == "scale":
            # A scaler makes these when it is first used.
            for part in ("scale", "growth_tracker"):
                if heap.is_tensor(tensor := heap.follow(value, (f"_{part}",))):
                    yield Kept(f"{name}/{part}", tensor, kind, stack, None)
        elif kind == "copy":
            for key, tensor in _members(value):
                if key not in aliases:
                    yield Kept(extended(name, value, key), tensor, kind, stack, None)


def _members(collection: Any) -> list[tuple[heap.Key, Tensor]]:
    return [(key, item) for key, item in heap.entries(collection) if heap.is_tensor(item)]


def _trained(batch: batches.Batch) -> None:
    memory, step = _memory(), position().steps
    if batch.source is not None and batch.source.number != memory.source:
        memory.source = batch.source.number
        if len(memory.steps_after_new_pass) < _FREE_SEARCHES + step / _STEPS_FOR_ONE_SEARCH:
            memory.steps_after_new_pass.append(step + 1)


batches.trained.connect(_trained)
steps.forward_begins.connect(lambda forward: _memory().census.called(forward.model.root))
