"""Follows values through a few steps, to tell state that matters from a batch, a log or a spare copy."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop.heap import storage_of
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.state import Kept
from samerun._tensors import random_operators
from samerun._tensors.access import tensors_in

_OVERWRITES = random_operators.OVERWRITING | {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_TAKES_ONLY_THE_SHAPE = (
    random_operators.SHAPED_LIKE
    | {f"{kind}_like" for kind in ("empty", "full", "ones", "zeros")}
    | {f"new_{kind}" for kind in ("empty", "full", "ones", "tensor", "zeros")}
)
_TAKES_ONLY_THE_FIRST = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})


class Influence(TorchFunctionMode):
    """Each tensor has a bit for each of the given ones whose present values went into it.

    A mode slows every operator, so this is on only in the steps that end a run. It is never left: the script may have
    entered other modes since.
    """

    def __init__(self, kept: list[Kept]) -> None:
        super().__init__()
        self._bits = {one.name: 1 << n for n, one in enumerate(kept)}
        self._marks: ByIdentity[int] = ByIdentity()
        # The given tensors go by their memory, since they are often written through `.data` or another view.
        self._memories = {storage_of(one.tensor): _Memory(one.tensor) for one in kept}
        for one in kept:
            self._memories[storage_of(one.tensor)].marks |= self._bits[one.name]
        self._in_loss = 0
        intercept("torch.autograd:backward", Layer.RECORDER, self._backward)
        self.__enter__()  # type: ignore[no-untyped-call]

    def reaches_loss(self, one: Kept) -> bool:
        return bool(self._in_loss & self._bits.get(one.name, 0))

    def is_carried(self, one: Kept) -> bool:
        """Whether what is now under this name was made from what was there at the start."""
        return bool(self._of([one.tensor]) & self._bits.get(one.name, 0))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not is_dynamo_compiling():
            with torch._C.DisableTorchFunction():
                self._follow(func, args, kwargs, result)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else None
        if name in _TAKES_ONLY_THE_SHAPE or attribute in ("grad", "_grad"):
            return
        if name == "__set__":
            if attribute == "data":
                self._marks[args[0]] = self._of(_tensors(args[1:]))
        elif name.startswith("_foreach_") and args:
            for n, target in enumerate(args[0] if name.endswith("_") else result):
                row = [arg[n] if isinstance(arg, list | tuple) else arg for arg in args]
                self._write(name, target, _tensors(row))
        elif args and isinstance(args[0], Tensor) and (name == "__setitem__" or result is args[0]):
            if name == "__setitem__" or name.endswith("_"):
                self._write(name, args[0], _tensors((args, kwargs)))
        elif outputs := _tensors(result):
            marks = self._of(_tensors(args[:1] if name in _TAKES_ONLY_THE_FIRST else (args, kwargs)))
            for output in outputs if marks else ():
                self._marks[output] = marks

    def _write(self, name: str, target: Tensor, inputs: list[Tensor]) -> None:
        marks = self._of(inputs[1:] if name in _OVERWRITES else inputs)
        if (memory := self._memories.get(storage_of(target))) is None:
            self._marks[target] = marks
        elif name in _OVERWRITES and target.numel() >= memory.size:
            memory.marks = marks
        else:
            memory.marks |= marks

    def _of(self, tensors: Iterable[Tensor]) -> int:
        marks = 0
        for tensor in tensors:
            memory = self._memories.get(storage_of(tensor))
            marks |= memory.marks if memory else self._marks.get(tensor) or 0
        return marks

    def _backward(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self._in_loss |= self._of(_tensors(args[:1]))
        return call(*args, **kwargs)


class _Memory:
    def __init__(self, tensor: Tensor) -> None:
        # Held, so that no other tensor comes to have its address.
        self.alias = tensor.detach()
        self.size = tensor.numel()
        self.marks = 0


def _tensors(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_in(value)]
