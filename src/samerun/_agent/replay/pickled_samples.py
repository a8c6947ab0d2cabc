"""Pickles samples, which may be anything that a data set returns."""

import io
import pickle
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


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A row of a data set is a view, and would bring the whole data set along.
        if type(value) is Tensor and value.layout is torch.strided and value.dtype is not torch.bfloat16:
            return torch.from_numpy, (value.detach().cpu().clone().numpy(),)
        return NotImplemented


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
