"""Finds the parameters, by their own names, that a library has joined into flat ones."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from samerun._agent.loop.identity import ByIdentity

# By the tensor that an optimizer would hold in their place, and by the module that they were taken from.
_by_holder: ByIdentity[list[Tensor]] = ByIdentity()
_by_module: ByIdentity[dict[str, Any]] = ByIdentity()
# Of an optimizer that holds nothing between its steps.
_by_optimizer: ByIdentity[list[list[Tensor]]] = ByIdentity()


def behind(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The parameters that these stand for. Most stand for themselves."""
    return [found for tensor in tensors for found in _by_holder.get(tensor) or (tensor,)]


def parameters(module: nn.Module) -> Mapping[str, Tensor | None]:
    """Its own, as they were before any was flattened."""
    table = module._parameters
    if "_flat_param" not in table and module not in _by_module:
        return table
    return {
        **{name: tensor for name, tensor in table.items() if name != "_flat_param"},
        **(_by_module.get(module) or {}),
    }


def groups(optimizer: Optimizer) -> list[list[Tensor]]:
    return _by_optimizer.get(optimizer) or [behind(group["params"]) for group in optimizer.param_groups]


def note_piece(module: nn.Module, name: str, piece: Tensor | None) -> None:
    _by_module[module] = {**(_by_module.get(module) or {}), name: piece}


def note_holder(holder: Tensor, pieces: list[Tensor]) -> None:
    _by_holder[holder] = pieces


def note_groups(optimizer: Optimizer, pieces: list[list[Tensor]]) -> None:
    _by_optimizer[optimizer] = pieces
