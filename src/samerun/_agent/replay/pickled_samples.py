"""Pickles samples, which may be anything that a data set returns. Each side keeps its own devices."""

import collections
import functools
import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import Tensor

from samerun._agent.replay import stage

_REFUSALS = (pickle.PicklingError, TypeError, AttributeError)


class _LeftOut:
    """In the place of a part that cannot be pickled, such as an open file. That only matters if it is used."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _use(self, *args: Any, **kwargs: Any) -> NoReturn:
        stage.give_up(f"a sample's `{self._kind}` cannot be pickled, so it cannot be given to the other side")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._use()

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __enter__ = __bytes__ = _use


def _tensor(place: Callable[[Tensor, str], Tensor], array: Any, dtype: torch.dtype, device: str) -> Tensor:
    return place(torch.from_numpy(array).view(dtype), device)


def _restored(array: Any, dtype: torch.dtype, device: str) -> Tensor:
    return _tensor(Tensor.to, array, dtype, device)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not _is_plain(value):
            return NotImplemented
        # A row of a data set is a view, and would bring the whole data set along.
        values = value.as_subclass(Tensor).detach().cpu().clone()
        array = (values.view(torch.int16) if value.dtype is torch.bfloat16 else values).numpy()
        arguments = array, value.dtype, str(value.device)
        if type(value) is Tensor:
            return _restored, arguments
        return torch._tensor._rebuild_from_type_v2, (_restored, type(value), arguments, vars(value))


def _is_plain(tensor: Tensor) -> bool:
    """Also of a subclass that only adds attributes, such as torchvision's `Image`."""
    kind = type(tensor)
    is_usual = kind.__reduce_ex__ is Tensor.__reduce_ex__ and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_usual and tensor.layout is torch.strided and not tensor.is_nested


class _Unpickler(pickle.Unpickler):
    """`place` gets each tensor on the CPU, and the device that it came from."""

    def __init__(self, data: bytes, place: Callable[[Tensor, str], Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._place = place

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return functools.partial(_tensor, self._place) if found is _restored else found


class _LeavingOut(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        try:
            pickle.dumps(value if isinstance(value, type | FunctionType) else value.__reduce_ex__(4)[0])
            pickle.dumps(type(value) if hasattr(value, "__dict__") and not callable(value) else None)
        except _REFUSALS:
            return _LeftOut, (type(value).__name__,)
        return super().reducer_override(value)


def pickled(sample: Any) -> bytes:
    for pickler in (_Pickler, _LeavingOut):
        buffer = io.BytesIO()
        try:
            pickler(buffer).dump(sample)
        except _REFUSALS as error:
            refusal = str(error)
        else:
            return buffer.getvalue()
    stage.give_up(f"the samples cannot be pickled, so they cannot be given to the other side ({refusal})")


def in_place_of(own: bytes, theirs: bytes) -> Any:
    """The other side's sample, with each tensor on the device of this side's that is like it and as far along."""
    devices: dict[tuple[torch.dtype, int], collections.deque[str]] = collections.defaultdict(collections.deque)

    def note(tensor: Tensor, device: str) -> Tensor:
        devices[tensor.dtype, tensor.dim()].append(device)
        return tensor

    def place(tensor: Tensor, _: str) -> Tensor:
        alike = devices.get((tensor.dtype, tensor.dim()))
        if not alike:
            return tensor.to(next((others[0] for others in devices.values()), "cpu"))
        return tensor.to(alike.popleft() if len(alike) > 1 else alike[0])

    _Unpickler(own, note).load()
    return _Unpickler(theirs, place).load()
