"""Notes each line that calls a model, so that samerun can tell the evaluations, and spoils their outputs if told to.

A reported number that moves when those outputs are spoiled comes from an evaluation.
"""

from typing import Any

import torch
from torch import Tensor, nn

from samerun._agent import frameworks
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import scattering, steps
from samerun._agent.loop.batches import feed
from samerun._agent.replay import current_samples, modules, printing, stage
from samerun._core.replay import ModelCall
from samerun._tensors import fingerprints
from samerun._tensors.access import is_distributed, is_readable, rebuilt, strided, tensors_in, whole

_MOST_TURNS = 4096

_inputs: dict[str, int | None] = {}
_to_spoil: list[nn.Module] = []


def _key(forward: steps.Forward) -> str:
    lines = " ".join(f"{frame.function}:{frame.line}" for frame in forward.stack[:2])
    return f"{modules.name_of(forward.module)} {forward.with_gradients} {forward.module.training} {lines}"


def _forward(forward: steps.Forward) -> None:
    if not stage.in_range():
        return
    key = _key(forward)
    if key in stage.told.spoiled:
        _to_spoil[:] = [forward.module]
    call = stage.report.model_calls.setdefault(key, ModelCall(stage.here(forward.stack)))
    if not call.trains and call.turns[-1:] != [stage.turn()] and len(call.turns) < _MOST_TURNS:
        call.turns.append(stage.turn())
        batch = feed().current()
        is_evaluated = batch is not None and batch.notes.get("ids", [0])[:1] >= [current_samples.EVALUATED]
        given = None if is_evaluated else _digest(forward)
        call.varied += _inputs.setdefault(key, given) != given
        _inputs[key] = given


def _digest(forward: steps.Forward) -> int | None:
    plain = (tensor for _, tensor in forward.inputs if is_readable(tensor) and not is_distributed(tensor))
    first = next(plain, None)
    return None if first is None else fingerprints.of_tensor(whole(strided(first.detach(), 256)))


def _forward_ended(forward: steps.Forward, output: Any) -> None:
    if (
        not (forward.with_gradients and stage.in_range())
        or (call := stage.report.model_calls.get(_key(forward))) is None
    ):
        return

    def trains(gradient: Tensor) -> None:
        call.trains = True

    for _, tensor in tensors_in(output) if not call.trains else ():
        if tensor.grad_fn is not None:
            tensor.register_hook(trains)


def _spoiled(tensor: Tensor) -> Tensor:
    """Other classes and other values, which are still probabilities if they were."""
    if not is_readable(tensor) or is_distributed(tensor):
        return tensor
    return torch.roll(tensor, 1) * 0.83 if tensor.is_floating_point() else torch.roll(tensor, 1)


def _call(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not _to_spoil or scattering.original_of(module) is not _to_spoil[0]:
        return call(module, *args, **kwargs)
    _to_spoil.clear()
    return rebuilt(call(module, *args, **kwargs), _spoiled)


class _Evaluations:
    """The replay, as a framework's module sees it."""

    collected = staticmethod(printing.collected)
    unheard = staticmethod(printing.unheard)

    def first_rows(self, batch: Any, size: int, kept: int) -> Any:
        return rebuilt(batch, lambda tensor: tensor[:kept] if tensor.shape[:1] == (size,) else tensor)

    def in_batches(self, size: int, ranks: int) -> None:
        stage.report.evaluation_batch = size, size * ranks

    def neutralised(self, what: str) -> None:
        stage.note(stage.report.neutralised, what)


def install() -> None:
    steps.forward_begins.connect(_forward)
    steps.forward_ended.connect(_forward_ended)
    for framework in frameworks.ALL:
        framework.compare_evaluations(_Evaluations())
    if stage.told.spoiled:
        intercept("torch.nn:Module._call_impl", Layer.REPLAY, _call)
