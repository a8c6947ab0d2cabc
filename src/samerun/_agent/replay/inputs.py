"""Keeps what goes into the model in the traced step, so that samerun can verify that both sides saw the same rows."""

import collections
import itertools
import os
import re
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samerun._agent.loop import steps
from samerun._agent.replay import current_samples, stage
from samerun._agent.user_code import Stack, user_stack
from samerun._core.replay import Input
from samerun._tensors.access import has_memory, is_distributed, is_readable, tensors_in
from samerun._tensors.sketches import as_array

_numbers = itertools.count()
# The storages of modules' outputs. A model that is fed by another is not fed with data.
_outputs: list[weakref.ref[Any]] = []


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if has_memory(tensor) else None


def _keep(key: str, tensor: Tensor, optional: bool, stack: Stack, place: int | None = None) -> None:
    """With `place`, the tensor is that one sample of the batch."""
    ids = current_samples.training_batch()[1]
    if place is not None:
        ids, tensor = [ids[place]], tensor[None]
    if not ids or tensor.requires_grad or not tensor.dim() or not tensor.numel():
        return
    if not is_readable(tensor) or is_distributed(tensor):
        return
    storage = _storage(tensor)
    if storage is not None and any(output() is storage for output in _outputs):
        return
    file = Path(stage.told.output, f"input-{os.getpid()}-{next(_numbers)}.npy")
    np.save(file, as_array(tensor))
    stage.report.inputs.append(Input(stage.turn(), key, str(file), ids, optional, stack[0] if stack else None))


def _forward(forward: steps.Forward) -> None:
    if not stage.is_traced():
        return
    name = next((name for name, module in forward.model.modules() if module is forward.module), "")
    listed = _listed_by_sample(forward.inputs, len(current_samples.training_batch()[1]))
    for path, tensor in forward.inputs:
        pattern, place = listed.get(path, (path, None))
        key = f"{forward.model.key}/{name}({pattern}) {forward.with_gradients}"
        _keep(key, tensor, not forward.with_gradients, forward.stack, place)


def _listed_by_sample(inputs: list[tuple[str, Tensor]], samples: int) -> dict[str, tuple[str, int]]:
    """Paths into a list with an entry for each sample, as detectors take: each without its index, and that index."""
    lists: dict[str, dict[int, tuple[str, Tensor]]] = collections.defaultdict(dict)
    for path, tensor in inputs:
        if index := re.search(r"\.(\d+)(?=\.|$)", path):
            lists[f"{path[: index.start()]}.*{path[index.end() :]}"][int(index[1])] = path, tensor
    return {
        path: (pattern, place)
        for pattern, entries in lists.items()
        if sorted(entries) == list(range(samples))
        and not all(tensor.is_nested or tensor.shape[:1] == (samples,) for _, tensor in entries.values())
        for place, (path, _) in entries.items()
    }


def _forward_ended(forward: steps.Forward, output: Any) -> None:
    if stage.is_traced():
        _outputs.extend(weakref.ref(storage) for _, t in tensors_in(output) if (storage := _storage(t)) is not None)


def note_operands(name: str, operands: tuple[Any, ...]) -> None:
    """With no loader, targets reach the loss by a path of their own, so they are verified where they arrive."""
    given = [(place, value) for place, value in enumerate(operands) if isinstance(value, Tensor)]
    # Without gradients, as in an initialiser, torch may refuse to say what a view was made by.
    is_traced = stage.is_traced() and torch.is_grad_enabled()
    if is_traced and any(value.grad_fn is not None for _, value in given) and (stack := user_stack()):
        for place, value in given:
            if value.numel() >= len(current_samples.training_batch()[1]):
                _keep(f"{Path(stack[0].file).name}:{stack[0].line} {name}({place})", value, False, stack)


def install() -> None:
    steps.forward_begins.connect(_forward)
    steps.forward_ended.connect(_forward_ended)
    steps.step_counted.connect(_outputs.clear)
