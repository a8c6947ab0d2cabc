"""Put Python kernels into PyTorch's dispatcher.

Unlike a mode, a kernel serves every thread, the backward pass and TorchScript, and costs other operators nothing.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Its kernels last as long as it does.
_library = torch.library.Library("aten", "IMPL")


def overloads(name: str) -> Iterator[Any]:
    """The dispatcher's forms of `aten::name`; none where this version of PyTorch lacks it."""
    packet = getattr(torch.ops.aten, name, None)
    for form in packet.overloads() if packet is not None else ():
        operator = getattr(packet, form)
        if torch._C._dispatch_has_kernel(operator.name()):
            yield operator


def register(operator: Any, key: str, kernel: Callable[..., Any]) -> None:
    """Run `kernel(operator, keys, *args, **kwargs)` when the dispatcher reaches `key`."""

    def unobserved(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return kernel(operator, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Replacing a built-in kernel is the purpose.
        _library.impl(operator, unobserved, key, with_keyset=True)


def cast(value: Any, source: tuple[torch.dtype, ...], target: torch.dtype) -> Any:
    """`value`, or each item of a list, as `target` if it is a CPU tensor of a `source` type."""
    if isinstance(value, torch.Tensor):
        # Not through `to`, where the replay widens every cast to 16 bits.
        return value.type(target) if value.dtype in source and value.is_cpu else value
    if isinstance(value, list | tuple):
        return type(value)(map(functools.partial(cast, source=source, target=target), value))
    return value
