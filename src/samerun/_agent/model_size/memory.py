"""Adds up what a side's processes are about to allocate, and stops them if the machine cannot hold it.

Only what is certain counts, so a model that fits is never refused: not activations, and nothing on a GPU.
"""

import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samerun._agent.loop import steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.model_size import building, weights
from samerun._core.jobs import Memory
from samerun._core.model_size import Claim, leave, left_in
from samerun._tensors.access import has_memory, is_distributed, local

# How long a rank holds back a large model, for the others to say whether they build one too.
_PATIENCE_SECONDS = 20
# Tensors like the parameter that an optimizer keeps at the least.
_STATES = {"Adam": 2, "AdamW": 2, "Adamax": 2, "NAdam": 2, "RAdam": 2, "Adadelta": 2, "RMSprop": 1}

_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def is_watched() -> bool:
    return building.job.memory is not None and not thread.sketching


def could_matter(parameters: float) -> bool:
    """Of a rough count. Sizing a model exactly takes a moment, which most can be spared."""
    return (memory := building.job.memory) is not None and 64 * parameters * memory.processes > memory.total


def loads_into_memory() -> bool:
    """Weights on their way from a file to a real GPU may only be mapped, which takes no memory."""
    return building.job.memory is not None and not building.job.memory.has_gpu


def require_room(name: str, build: Callable[[], nn.Module], dtype: torch.dtype | None = None) -> None:
    """Before a model is downloaded or allocated. `build` makes one like it, which is then stored as `dtype`."""
    if not is_watched() or torch.get_default_device().type != "cpu" or _builds_empty():
        return
    try:
        with weights.sketching("meta"):
            parameters = list(build().parameters())
    except Exception:
        # The real call shows the script its own error, if it is one.
        return
    size = sum(p.numel() * (dtype if dtype and p.is_floating_point() else p.dtype).itemsize for p in parameters)
    count = sum(parameter.numel() for parameter in parameters)
    _claim(_size(_held()) + size, f"{name} has {count:,} parameters, whose weights alone", waits=True)


def hold(model: nn.Module) -> None:
    if is_watched():
        _models.add(model)
        leave(building.job.folder, Claim(os.getpid(), _size(_held()), has_allocated=True))


def _builds_empty() -> bool:
    """Accelerate's `init_empty_weights` and DeepSpeed's `zero.Init` take each parameter away as it is made."""
    partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    is_emptied = nn.Module.register_parameter.__name__ == "register_empty_parameter"
    return is_emptied or bool(getattr(partitioning, "zero_init_context", 0))


def _held() -> Iterator[Tensor]:
    return (parameter for model in list(_models) for parameter in model.parameters())


def _in_memory(tensors: Iterable[Tensor | None]) -> Iterator[Tensor]:
    for tensor in tensors:
        part = local(tensor) if tensor is not None and is_distributed(tensor) else tensor
        if part is None or not has_memory(part) or part.device.type not in ("cpu", "cuda"):
            continue
        # The stand-in's GPUs are in this memory too, which the storage shows.
        if part.untyped_storage().device.type == "cpu":
            yield part


def _size(tensors: Iterable[Tensor | None]) -> int:
    storages = (tensor.untyped_storage() for tensor in _in_memory(tensors))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _before_first_step(optimizer: Optimizer) -> None:
    """Only now is it known which parameters get gradients, and how they are sharded."""
    steps.gradients_ready.release(_before_first_step)
    if position().steps:
        return
    trained = [parameter for parameter in steps.parameters_of(optimizer) if parameter.grad is not None]
    gradients = [parameter.grad for parameter in trained]
    states = _STATES.get(type(optimizer).__name__, 0) if type(optimizer).__module__.startswith("torch.") else 0
    state = states * sum(gradient.nbytes for gradient in _in_memory(gradients))
    what = f"The weights, their gradients and the state of {type(optimizer).__name__}"
    _claim(_size([*_held(), *trained, *gradients]) + state, what)


def _claim(size: int, what: str, waits: bool = False) -> None:
    folder, memory = building.job.folder, building.job.memory
    assert memory is not None
    leave(folder, Claim(os.getpid(), size))
    deadline = time.monotonic() + _PATIENCE_SECONDS * (waits and size * memory.processes > memory.total)
    while True:
        own, beside = _claims([folder]), _claims(memory.beside)
        if sum(own) > memory.total:
            building.refuse(_too_large(what, own, memory), is_for_memory=True)
        if sum(own + beside) > memory.total:
            building.refuse("Both sides do not fit at once.", is_for_memory=True, is_crowded=True)
        if time.monotonic() >= deadline or sum(claim >= size for claim in own + beside) >= memory.processes:
            return
        time.sleep(0.1)


def _claims(folders: Iterable[str]) -> list[int]:
    sizes = []
    for claim in (claim for folder in folders for claim in left_in(folder, Claim)):
        with contextlib.suppress(OSError):
            os.kill(claim.pid, 0)
            sizes.append(min(claim.size, _in_use(claim.pid)) if claim.has_allocated else claim.size)
    return sizes


def _in_use(pid: int) -> int:
    """Nothing, where the system does not tell."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _too_large(what: str, claims: list[int], memory: Memory) -> str:
    site = building.where()
    at = f" ({Path(site.file).name}:{site.line})" if site.file else ""
    over = f" in {len(claims)} processes" if len(claims) > 1 else ""
    return f"{what} take at least {_amount(sum(claims))}{over}{at}. This machine has {_amount(memory.total)} of memory."


def _amount(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def floating(given: Any) -> torch.dtype | None:
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    return dtype if isinstance(dtype, torch.dtype) else None


def install() -> None:
    steps.gradients_ready.connect(_before_first_step)
