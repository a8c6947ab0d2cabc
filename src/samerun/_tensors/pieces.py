"""A parameter that a library has flattened and shared out, in its own shape again."""

from typing import Any, Protocol

import torch
from torch import Tensor


class Store(Protocol):
    """Where the library keeps one parameter's values, or their gradient."""

    # Ranks with the same number hold the same part.
    @property
    def shard(self) -> int: ...

    @property
    def is_trained(self) -> bool: ...

    def local(self) -> Tensor:
        """This rank's part, which may be empty."""

    def read(self) -> Tensor:
        """All values, flat. Every rank must ask."""

    def write(self, values: Tensor) -> None:
        """From all values, flat."""

    def gradient(self) -> "Store | None":
        """None on every rank, or on none."""


class Piece(Tensor):
    """It holds no values, and is read as a DTensor is."""

    store: Store
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, shape: torch.Size, store: Store) -> "Piece":
        like = store.local()
        with torch._C.DisableTorchFunction():
            piece: Piece = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        piece.store = store
        return piece

    @classmethod
    def __torch_dispatch__(cls, func: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"{func} cannot work on a flattened parameter")

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.store.is_trained

    @property
    def grad(self) -> "Piece | None":  # type: ignore[override]
        store = self.store.gradient()
        return None if store is None else Piece(self.shape, store)

    @property
    def _local_tensor(self) -> Tensor:
        return self.store.local()

    def full_tensor(self) -> Tensor:
        return self.store.read().view(self.shape)
