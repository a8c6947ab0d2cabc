"""Made-up weights in place of pretrained ones. They depend on where those come from, and on no seed."""

import contextlib
import math
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from samerun._agent.loop.signals import thread
from samerun._core.checkout import as_in_the_tree

# Added to biases and scales. A scale that starts at zero would hide the gradients of all that is behind it.
_SPREAD = 0.1


def source_of(name: Any, subfolder: str | None = None, revision: str | None = None, variant: str | None = None) -> str:
    path = Path(name, subfolder or "")
    if Path(name).exists():
        source = as_in_the_tree(str(path.resolve()))
    else:
        source = path.as_posix() + (f"@{revision}" if revision not in (None, "main") else "")
    return f"{source} ({variant})" if variant else source


def is_folder(name: Any) -> bool:
    return isinstance(name, str | os.PathLike) and Path(name).is_dir()


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """Draws in here are alike everywhere, leave the script's generator as it was, and are not taken for its own."""
    state, was_drawing = torch.default_generator.get_state(), thread.drawing
    torch.default_generator.manual_seed(0)
    thread.drawing = True
    try:
        yield
    finally:
        thread.drawing = was_drawing
        torch.default_generator.set_state(state)


@contextlib.contextmanager
def sketching(device: str) -> Iterator[None]:
    """For a model that the script never gets."""
    before, thread.sketching = thread.sketching, True
    try:
        with apart(), torch.device(device):
            yield
    finally:
        thread.sketching = before


def make_up(parameters: Iterable[tuple[str, Tensor]], source: str) -> None:
    """Fills freshly initialised parameters. Fixed ones, such as a table of sines, stay."""
    with apart(), torch.no_grad():
        for name, parameter in parameters:
            if not parameter.requires_grad or parameter.is_meta:
                continue
            torch.default_generator.manual_seed(zlib.crc32(f"{source}\0{name}".encode()))
            values = torch.randn(parameter.shape, dtype=torch.float32, device="cpu")
            if parameter.ndim > 1:
                values /= math.sqrt(max(math.prod(parameter.shape[1:]), 1))
            else:
                # What is drawn at first would follow the script's seed, in a model that the script's own call built.
                is_constant = parameter.unique().numel() == 1 and parameter.numel() > 1
                values = values * _SPREAD + (parameter.float().cpu() if is_constant else 0)
            parameter.copy_(values)
