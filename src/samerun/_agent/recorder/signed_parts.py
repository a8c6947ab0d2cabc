"""The parts of a step's signature that are read from models and optimizers. No tensor's values are read."""

from collections.abc import Hashable

from torch import Tensor, nn
from torch.optim import Optimizer

from samerun._agent.loop.models import Model, is_metric
from samerun._agent.recorder import scalars
from samerun._agent.recorder.changes import Signature
from samerun._tensors.access import address

_NOT_SETTINGS = frozenset({"params", "lr", "param_names"})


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
            signature[what, model.key] = scalars.of_module(module)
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
    signature: Signature = {("optimizer", n): scalars.among(group, _NOT_SETTINGS) for n, group in enumerate(groups)}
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
