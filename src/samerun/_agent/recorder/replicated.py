"""Records the tensors that a tensor-parallel layer takes, unchecked, to be equal on all its ranks."""

from typing import Any

import torch

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import steps
from samerun._agent.loop.signals import position, thread
from samerun._agent.recorder.initial_weights import finite
from samerun._agent.recorder.recording import guarded, recorder
from samerun._agent.user_code import user_stack
from samerun._core.record import schema
from samerun._tensors import fingerprints

_MOST_WINDOWS = 2
_MOST_CALLS = 256


class _Calls:
    def __init__(self) -> None:
        self.by_window = [0] * _MOST_WINDOWS


@guarded
def _note(tensor: Any) -> None:
    record, window, mesh = recorder(), position().backwards, tensor.device_mesh
    calls, values = record.state(_Calls).by_window, tensor._local_tensor
    # A compiler traces with fake tensors, which have no values to read.
    if type(values).__name__ not in ("Tensor", "AsyncCollectiveTensor") or calls[window] >= _MOST_CALLS:
        return
    calls[window] += 1
    if values.is_meta or values.is_complex() or not values.numel():
        return
    for axis, placement in enumerate(tensor.placements):
        ranks = torch.distributed.get_process_group_ranks(mesh.get_group(axis))
        if len(ranks) > 1 and placement.is_replicate():
            sketch = [finite(number) or 0.0 for number in fingerprints.of_activation(values).tolist()]
            record.add(schema.Replicated(window, calls[window], record.site(user_stack()), ranks, sketch))
        elif len(ranks) > 1 and placement.is_shard(0) and sum(calls) == 1:
            record.add(schema.Parallel("rows", ranks, record.site(user_stack())))


def _from_local(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    tensor = call(*args, **kwargs)
    is_watched = not torch.compiler.is_compiling() and position().backwards < _MOST_WINDOWS
    # Selective checkpointing counts the operators that its mode sees, and would mistake the recorder's for the model's.
    if is_watched and thread.module_depth and not (steps.in_backward() or torch._C._len_torch_dispatch_stack()):
        _note(tensor)
    return tensor


def install() -> None:
    # Not `DTensor.from_local` itself, which the compiler knows by identity. The second module is torch 2.4's.
    for module in ("torch.distributed.tensor._api", "torch.distributed._tensor.api"):
        intercept(f"{module}:_FromTorchTensor.forward", Layer.RECORDER, _from_local)
