"""The hashes as operators that `torch.compile` calls without looking inside.

They rely on signed overflow, which generated C++ is free to get wrong. Eager code skips the dispatcher.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samerun._tensors import hashing

_library = torch.library.Library("samerun", "FRAGMENT")


def _define(function: Callable[..., Tensor], dtype: torch.dtype, more: str = "") -> None:
    def describe(key: int, samples: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
        return samples.new_empty(shape, dtype=dtype)

    name = function.__name__
    _library.define(f"{name}(SymInt key, Tensor samples, SymInt[] shape{more}) -> Tensor")
    _library.impl(name, function, "CompositeExplicitAutograd")
    _library.impl(name, describe, "Meta")


_define(hashing.long_words, torch.int64)
_define(hashing.words, torch.int32)
_define(hashing.keep_mask, torch.uint8, ", float p")


def long_words(key: int, samples: Tensor, shape: Sequence[int]) -> Tensor:
    return (torch.ops.samerun.long_words if torch.compiler.is_compiling() else hashing.long_words)(key, samples, shape)


def words(key: int, samples: Tensor, shape: Sequence[int]) -> Tensor:
    return (torch.ops.samerun.words if torch.compiler.is_compiling() else hashing.words)(key, samples, shape)


def keep_mask(key: int, samples: Tensor, shape: Sequence[int], p: float) -> Tensor:
    return (torch.ops.samerun.keep_mask if torch.compiler.is_compiling() else hashing.keep_mask)(key, samples, shape, p)
