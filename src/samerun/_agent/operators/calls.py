"""One call of an operator, taken out of the script so that it can be made again on any device."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samerun._tensors.access import tensors_in

# An output's path in the result, and the operand whose gradient is meant, or None for the output itself.
Key = tuple[str, int | None]
Outcome = dict[Key, Tensor]
CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Operand:
    """`requires_grad` is kept as it was, since a device may choose its kernel by it."""

    values: Tensor
    on_device: bool
    requires_grad: bool
    # An expression for `values`, where they are made up.
    recipe: str | None = None


@dataclass(frozen=True)
class Slot:
    """Stands among the arguments for the operand with this number."""

    number: int


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Arguments, with `change` applied to all that is no container."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(member, change) for member in value)
    if isinstance(value, dict):
        return {name: mapped(member, change) for name, member in value.items()}
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), change))
    return change(value)


def slotted(arguments: Any) -> tuple[Any, list[Tensor]]:
    """The arguments with slots for their tensors, and those tensors, each once."""
    found: dict[int, tuple[Slot, Tensor]] = {}

    def slot(value: Any) -> Any:
        return found.setdefault(id(value), (Slot(len(found)), value))[0] if isinstance(value, Tensor) else value

    return mapped(arguments, slot), [tensor for _, tensor in found.values()]


def filled(arguments: Any, tensors: list[Tensor], device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    def fill(value: Any) -> Any:
        if isinstance(value, Slot):
            return tensors[value.number]
        return device if isinstance(value, torch.device) else dtype if value is torch.float32 else value

    return mapped(arguments, fill)


def slopes(output: Tensor) -> Tensor:
    """A gradient to send back through an output: the same on every device, and with no pattern that could cancel."""
    return torch.arange(output.numel(), device=CPU).float().cos().view(output.shape).to(output)


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: tuple[Operand, ...]
    with_gradients: bool

    @classmethod
    def of(cls, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> "Call":
        (args, kwargs), tensors = slotted((args, kwargs))
        operands = (Operand(t.detach().to(CPU, copy=True), not t.is_cpu, t.requires_grad) for t in tensors)
        return cls(name, function, args, kwargs, tuple(operands), torch.is_grad_enabled())

    @property
    def in_place(self) -> bool:
        own = self.name.rpartition(".")[2]
        assigns = own == "__setitem__" or (own.startswith("__i") and own != "__invert__")
        return assigns or (own.endswith("_") and not own.endswith("__")) or bool(self.kwargs.get("inplace"))

    def with_operand(self, number: int, values: Tensor, recipe: str | None = None) -> "Call":
        changed = dataclasses.replace(self.operands[number], values=values, recipe=recipe)
        return dataclasses.replace(self, operands=(*self.operands[:number], changed, *self.operands[number + 1 :]))

    def run(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Outcome:
        """On copies, with `dtype` for float32. Gives the outputs, and then their gradients, all on the CPU."""
        leaves = [_placed(operand, device, dtype) for operand in self.operands]
        # Activation checkpointing must not count these tensors among its own.
        unpacked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        with torch.set_grad_enabled(self.with_gradients), unpacked:
            given = [leaf.clone() for leaf in leaves] if self.in_place and self.with_gradients else leaves
            args, kwargs = filled((self.args, self.kwargs), given, device, dtype)
            result = self.function(*args, **kwargs)
            outputs = dict(tensors_in(args[0] if result is None else result))
            found: Outcome = {(path, None): output for path, output in outputs.items()}
            found.update(_gradients(outputs, leaves) if self.with_gradients else ())
        return {key: tensor.detach().to_dense().cpu() for key, tensor in found.items()}


def _placed(operand: Operand, device: torch.device, dtype: torch.dtype) -> Tensor:
    own = operand.values.dtype
    placed = operand.values.to(device if operand.on_device else CPU, dtype if own is torch.float32 else own, copy=True)
    return placed.requires_grad_(operand.requires_grad)


def _gradients(outputs: dict[str, Tensor], leaves: list[Tensor]) -> Iterator[tuple[Key, Tensor]]:
    trained = {number: leaf for number, leaf in enumerate(leaves) if leaf.requires_grad}
    for path, output in outputs.items():
        if output.requires_grad:
            found = torch.autograd.grad(
                output, list(trained.values()), slopes(output), retain_graph=True, allow_unused=True
            )
            yield from (((path, n), grad) for n, grad in zip(trained, found, strict=True) if grad is not None)
