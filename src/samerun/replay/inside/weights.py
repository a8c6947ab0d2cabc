"""Starts every run from the lead's weights."""

import weakref

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from samerun.loop import batches, lazy, models, steps
from samerun.loop.models import Model
from samerun.loop.signals import position
from samerun.loop.tensors import is_readable
from samerun.replay.inside import stage, store

# For each tensor, the step after which the lead last saved it. -1 is its start.
saved_after: dict[str, int] = {}
# Model key -> whether it was being trained when its weights were set.
_started: dict[str, bool] = {}
_optimizers: list[weakref.ref[Optimizer]] = []
_outside_modules: dict[str, Tensor] = {}


def parameters() -> dict[str, Tensor]:
    """Each once, however many names it has."""
    found: dict[int, tuple[str, Tensor]] = {}
    for model in models.known_models():
        for held in model.tensors() if model.key in _started else ():
            if held.is_parameter and is_readable(held.tensor):
                found.setdefault(id(held.tensor), (f"{model.key}/{held.name}", held.tensor))
    return {**dict(found.values()), **_outside_modules}


def _start(name: str, tensor: Tensor, required: bool) -> None:
    told = stage.told
    if told.lead:
        if told.perturbation and required and name not in saved_after:
            store.assign(tensor, store.perturb(store.whole(tensor).clone(), told.perturbation, name))
        store.save(tensor, "weights", name, -1)
    else:
        values = store.load("weights", name, -1)
        if values is None or values.shape != tensor.shape:
            if required:
                stage.give_up(f"`{name.partition('/')[2]}` has no counterpart of its shape in the reference's model")
            return
        store.assign(tensor, store.perturb(values, told.perturbation * required, name))
    saved_after[name] = -1
    if required and tensor.is_floating_point() and lazy.stored_type(tensor).itemsize < 4:
        stage.note(
            stage.report.doubts, "the weights are in 16 bits, whose rounding hides the cause; load them in float32"
        )


def _start_model(model: Model, training: bool) -> None:
    if _started.get(model.key, -1) >= training:
        return
    if any(is_lazy(held.tensor) for held in model.tensors()):
        # It gets its weights in this call, so the next one must set them.
        return
    _started[model.key] = training
    for held in model.tensors():
        if is_readable(held.tensor):
            _start(f"{model.key}/{held.name}", held.tensor, required=held.is_parameter)
    stage.show_progress()


def _forward(forward: steps.Forward) -> None:
    # Again at its first training call, because the script may load weights after a first evaluation.
    _start_model(forward.model, forward.with_gradients)
    if not position().backwards and forward.with_gradients:
        _start_trained_models()


def _start_trained_models() -> None:
    """A model may be used through its weights before it is called, or without ever being called."""
    held = [tensor for ref in _optimizers if (optimizer := ref()) for tensor in steps.parameters_of(optimizer)]
    for model in models.models_holding(held):
        _start_model(model, training=False)


def _delivered(batch: batches.Batch) -> None:
    if not position().backwards and "ids" in batch.notes:
        _start_trained_models()


def _optimizer_built(optimizer: Optimizer) -> None:
    _optimizers.append(weakref.ref(optimizer))
    known = {id(tensor) for tensor in _outside_modules.values()} | {id(t) for _, t in models.all_parameters()}
    for tensor in steps.parameters_of(optimizer):
        if id(tensor) not in known:
            name = f"optimizer/tensor {len(_outside_modules) + 1}"
            _outside_modules[name] = tensor
            _start(name, tensor, required=True)


def install() -> None:
    steps.forward_begins.connect(_forward)
    steps.optimizer_built.connect(_optimizer_built)
    batches.delivered.connect(_delivered)
