"""Which of the functions that a script calls are operators, and how to write their names."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from samerun._agent.hooks.intercept import original

_NAMESPACES = ("nn.functional", "", "Tensor", "linalg", "fft", "special", "_VF")
# These move, allocate or describe a tensor, so there is no arithmetic in them to repeat.
_BOOKKEEPING = frozenset(
    """
    backward clone copy_ cpu cuda data detach detach_ device dim element_size empty_like item new_empty
    new_empty_strided numel pin_memory record_stream requires_grad_ resize_ resize_as_ retain_grad set_ size
    storage_offset stride to tolist type type_as
    """.split()  # noqa: SIM905
)
_SYMBOLS = "add and floordiv lshift matmul mod mul or pow rshift sub truediv div xor".split()  # noqa: SIM905
_SPECIAL_METHODS = frozenset(
    [f"__{side}{name}__" for name in _SYMBOLS for side in ("", "r", "i")]
    + [f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "invert", "getitem", "setitem")]
)
_CASTS = frozenset({"bool", "int", "long"})


@functools.lru_cache(maxsize=4096)
def public_name(function: Callable[..., Any]) -> str | None:
    """Such as "torch.nn.functional.linear". None for what must not be repeated, such as a collective or a hook."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}" if str(function).startswith("aten.") else None
    own = getattr(function, "__name__", "")
    if own in _BOOKKEEPING or own.startswith("is_"):
        return None
    for namespace in _NAMESPACES:
        path = ["torch", *filter(None, namespace.split("."))]
        owner = functools.reduce(getattr, path[1:], torch)
        for name in (own, own.removeprefix(f"{namespace}_"), f"__{own}__", own.lstrip("_")):
            if original(getattr(owner, name, None)) is original(function) and _computes(namespace, name):  # type: ignore[arg-type]
                return ".".join([*path, name])
    return None


def _computes(namespace: str, name: str) -> bool:
    if namespace not in ("", "Tensor") or name in _SPECIAL_METHODS | _CASTS:
        return True
    return not name.startswith("__") and (hasattr(torch.ops.aten, name) or name in torch.functional.__all__)
