"""Names every module that the script keeps, called or not, and leaves out those that exist only in passing."""

import gc
import weakref
import zlib
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor, nn

from samerun._agent.loop import flattened, models
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.signals import position


class Member(NamedTuple):
    module: weakref.ref[nn.Module]
    key: str
    # Its name within the model, with a dot; or nothing for the model itself.
    prefix: str


class Census:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self._keys: ByIdentity[str] = ByIdentity()
        self._survivors: ByIdentity[bool] = ByIdentity()
        self._first_call: ByIdentity[int] = ByIdentity()
        self._called_again: ByIdentity[bool] = ByIdentity()

    def called(self, root: nn.Module) -> None:
        if root not in self._first_call:
            self._first_call[root] = position().steps
        elif root not in self._called_again and self._first_call[root] != position().steps:
            self._called_again[root] = True

    def out_of_reach(self, reached: Collection[int], held: Collection[int]) -> list[nn.Module]:
        """Those that live on although the search did not come to them, say in a library's cache."""
        if not all(module in self._survivors for module in self._unreached(reached, held)):
            # Nothing else tells them from garbage.
            gc.collect()
        found = self._unreached(reached, held)
        for module in found:
            self._survivors[module] = True
        return found

    def _unreached(self, reached: Collection[int], held: Collection[int]) -> list[nn.Module]:
        # `models.keep_alive` keeps whatever was once called, such as a copy that was made for one evaluation.
        dropped = {
            id(part)
            for model in models.known_models()
            if id(model.root) not in reached and model.root not in self._called_again and not _trains(model.root, held)
            for _, part in model.modules()
        }
        return [
            module
            for module in models.living()
            if id(module) not in reached and id(models.unwrap(module)) not in dropped
            if any(id(part) not in reached and holds_tensors(part) for _, part in models.walk(module))
        ]

    def take(self, variables: dict[int, str], held: Collection[int]) -> None:
        """`variables`: by id, the modules that count, each with the variable that holds it."""
        living = [module for module in models.living() if id(module) in variables]
        parts = {id(child) for module in living for _, child in module._modules.items() if child is not module}
        # A model that has a name keeps it, even if it is put into another one later.
        tops = [module for module in living if module in self._keys]
        tops += [models.unwrap(module) for module in living if id(module) not in parts]
        roots = sorted(
            {id(root): root for root in tops}.values(), key=lambda r: (r not in self._keys, models.birth_order(r))
        )
        self.members = []
        seen: set[int] = set()
        elders: list[str] = []
        for root in roots:
            own = _parts(root)
            new = [(name, part) for name, part in own if id(part) not in seen]
            # A slice of a Sequential has nothing of its own.
            if not new or (len(new) < len(own) and not any(holds_tensors(part) for _, part in new)):
                continue
            seen.update(id(part) for _, part in new)
            if root not in self._keys:
                self._keys[root] = self._key(root, variables[id(root)], elders, held)
            key = self._keys[root]
            elders.append(key.partition("-")[0])
            self.members += [Member(weakref.ref(part), key, f"{name}." if name else "") for name, part in new]

    def _key(self, root: nn.Module, variable: str, elders: list[str], held: Collection[int]) -> str:
        """Counting twins, as `models` does, would rename a teacher on the rank that also keeps an average."""
        if not any(parameters_of(part) for _, part in models.walk(root)):
            key = f"{zlib.crc32(type(root).__name__.encode()):08x}-{variable or 0}"
        elif _trains(root, held):
            known = (model.key for model in models.known_models() if model.root is root)
            key = next(known, None) or f"{models.layout(root)}-{elders.count(models.layout(root))}"
        else:
            twins = elders.count(layout := models.layout(root))
            key = f"{layout}-{(variable or twins) if twins else 0}"
        taken = set(self._keys.values())
        return next(name for n in range(len(taken) + 1) if (name := f"{key}#{n + 1}" if n else key) not in taken)


def holds_tensors(module: nn.Module) -> bool:
    return any(
        tensor is not None for table in (flattened.parameters(module), module._buffers) for tensor in table.values()
    )


def parameters_of(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in flattened.parameters(module).values() if tensor is not None]


def _trains(root: nn.Module, held: Collection[int]) -> bool:
    return any(id(tensor) in held for _, part in models.walk(root) for tensor in parameters_of(part))


def _parts(root: nn.Module) -> list[tuple[str, nn.Module]]:
    parts = list(models.walk(root))
    metrics = [part for _, part in parts if models.is_metric(type(part))]
    left_out = {id(inner) for metric in metrics for _, inner in models.walk(metric)}
    return [(name, part) for name, part in parts if id(part) not in left_out]
