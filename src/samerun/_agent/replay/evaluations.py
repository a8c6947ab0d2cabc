"""Notes each line that calls a model, so that samerun can tell the evaluations, and spoils their outputs if told to.

A reported number that moves when those outputs are spoiled comes from an evaluation.
"""

from typing import Any

import torch
from torch import Tensor, nn

from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import steps
from samerun._agent.loop.batches import feed
from samerun._agent.loop.tensors import is_distributed, is_readable, strided, tensors_in
from samerun._agent.replay import current_samples, modules, saved_tensors, stage
from samerun._agent.skim.copies import rebuilt
from samerun._core.replay import PADDED_LOSS, ModelCall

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
    return None if first is None else saved_tensors.digest(saved_tensors.whole(strided(first.detach(), 256)))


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


def _unpadded_loss(call: Call, trainer: Any, /, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Trainer cuts the rows that pad a last batch from its predictions, but they are in that batch's mean loss."""
    loss, *rest = call(trainer, model, inputs, *args, **kwargs)
    accelerator, size = trainer.accelerator, trainer.args.eval_batch_size
    real = accelerator.gradient_state.remainder if accelerator.gradient_state.end_of_dataloader else 0
    if loss is not None and accelerator.num_processes > 1 and real > 0 and real % size:
        # Every rank calls, since they may count their tokens together.
        own = max(real - accelerator.process_index * size, 1)
        rows = rebuilt(inputs, lambda tensor: tensor[:own] if tensor.shape[:1] == (size,) else tensor)
        loss = call(trainer, model, rows, *args, **kwargs)[0]
        stage.note(stage.report.neutralised, PADDED_LOSS)
    return (loss, *rest)


def _call(call: Call, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if not _to_spoil or module is not _to_spoil[0]:
        return call(module, *args, **kwargs)
    _to_spoil.clear()
    return rebuilt(call(module, *args, **kwargs), _spoiled)


def install() -> None:
    steps.forward_begins.connect(_forward)
    steps.forward_ended.connect(_forward_ended)
    intercept("transformers.trainer:Trainer.prediction_step", Layer.REPLAY, _unpadded_loss)
    if stage.told.spoiled:
        intercept("torch.nn:Module._call_impl", Layer.REPLAY, _call)
