"""Compares weights and state with the lead's, and then overwrites them, so that no error is carried on.

That is done when training begins, after each update, and again when the next step's forward pass begins, by when
everything between the two steps has run.
"""

import collections
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from samerun._agent.frameworks import xla
from samerun._agent.hooks.intercept import Call, Layer, intercept
from samerun._agent.loop import batches, models, state, steps
from samerun._agent.loop.batches import feed
from samerun._agent.loop.identity import ByIdentity
from samerun._agent.loop.models import Model
from samerun._agent.loop.signals import position, thread
from samerun._agent.replay import current_samples, saved_tensors, seeding, stage
from samerun._agent.replay.following import Entry, follow, latest, leads
from samerun._agent.replay.saved_tensors import Saved
from samerun._core.replay import Difference, Moved
from samerun._tensors import fingerprints
from samerun._tensors.access import is_distributed, is_readable, local

_MOST_REPORTS_OF_A_TENSOR = 8


# Model key -> whether it was being trained when its weights were set.
_started: dict[str, bool] = {}
_optimizers: list[weakref.ref[Optimizer]] = []
_outside_modules: dict[str, Tensor] = {}
_held: set[int] = set()
_last_boundary = -1
_last_resumed = -1
_reports: collections.Counter[str] = collections.Counter()
_saves: collections.Counter[int] = collections.Counter()
_running: dict[str, Entry] = {}
# Digests of this rank's shards after their last update.
_shards: dict[str, int] = {}
_followed: ByIdentity[bool] = ByIdentity()
# Set where other ranks own some tensors and send them after the step, so that its update is only complete later.
awaited: list[Difference] | None = None


def parameters() -> dict[str, Tensor]:
    """Each once, however many names it has."""
    found: dict[int, tuple[str, Tensor]] = {}
    for model in models.known_models():
        for held in model.tensors() if model.key in _started else ():
            if held.is_parameter and is_readable(held.tensor):
                found.setdefault(id(held.tensor), (f"{model.key}/{held.name}", held.tensor))
    return {**dict(found.values()), **_outside_modules}


def held_tensors() -> list[Tensor]:
    return [tensor for ref in _optimizers if (optimizer := ref()) for tensor in steps.trained_by(optimizer)]


@stage.unwatched
def entries() -> dict[str, Entry]:
    global _held
    # A script's optimizers may be gone by the time that it ends.
    held = _held = set(map(id, held_tensors())) or _held
    named = parameters()
    found = {name: Entry(tensor, "trained") for name, tensor in named.items() if id(tensor) in held}
    used = set(map(id, named.values()))
    kept = [one for one in state.kept(held) if is_readable(one.tensor) and one.tensor.layout is torch.strided]
    stage.report.has_flat_copy = state.has_flat_copy()
    is_new = [one for one in kept if one.kind == "copy" and stage.report.kinds.get(one.name) != "copy"]
    following = state.follows_weights(is_new) if is_new and stage.told.lead else set()
    for one in kept:
        kind: str = one.kind
        if kind == "copy" and stage.report.kinds.get(one.name) != "copy" and one.name not in following:
            # The lead decides. Any other collection of that shape may hold a rank's own gradients.
            kind = "copy" if not stage.told.lead else "loose"
        elif kind == "buffer" and isinstance(one.module, nn.modules.batchnorm._NormBase):
            kind = "running"
        if kind != "loose" or stage.told.traced_turn is not None:
            found[one.name] = Entry(one.tensor, kind, one.stack, id(one.tensor) in used)
    return found


@stage.unwatched
def _start(moment: str, tensors: dict[str, Entry]) -> None:
    theirs = {} if stage.told.lead else {name: saved for name, (_, saved) in leads(moment).items()}
    for name, (tensor, kind, *_) in tensors.items():
        if name not in latest and (initialiser := seeding.initialiser_of(tensor)):
            stage.report.initialisers[name] = initialiser
        if kind != "trained":
            continue
        if not stage.told.lead and (name not in theirs or theirs[name].shape != list(tensor.shape)):
            stage.give_up(f"`{name.partition('/')[2]}` has no counterpart of its shape in the reference's model")
        if tensor.is_floating_point() and xla.stored_type(tensor).itemsize < 4:
            stage.note(
                stage.report.doubts, "the weights stay in 16 bits, whose rounding hides the cause; load them in float32"
            )
    follow(moment, tensors, None)


def _start_model(model: Model, training: bool) -> None:
    if _started.get(model.key, -1) >= training:
        return
    tensors = model.tensors()
    is_first, _started[model.key] = model.key not in _started, training
    # A model that is first called late has been followed since it was built.
    if position().steps and any(held.tensor in _followed for held in tensors):
        return
    found = _first_entries(model, tensors)
    _start(f"start {model.key} {training}", found)
    # Another side may evaluate first where the lead does not.
    if is_first and training and stage.told.lead:
        _start(f"start {model.key} False", found)
    stage.show_progress()


def _first_entries(model: Model, tensors: Iterable[Any]) -> dict[str, Entry]:
    return {
        f"{model.key}/{held.name}": Entry(
            held.tensor,
            "trained" if held.is_parameter else "buffer",
            models.built_at(held.module, held.name.rpartition(".")[2]),
        )
        for held in tensors
        if is_readable(held.tensor) and held.tensor.layout is torch.strided
    }


def _materialise(call: Call, layer: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """A lazy layer gets its weights in its first call, after those of its model were set."""
    call(layer, *args, **kwargs)
    for model in models.known_models():
        found = _first_entries(model, (held for held in model.tensors() if held.module is layer))
        if found and model.key in _started:
            _start(f"start {min(found)}", found)


def start_trained_models() -> None:
    """A model may be used through its weights before it is called, or without ever being called."""
    for model in models.models_holding(held_tensors()):
        _start_model(model, training=False)


def begin_turn() -> None:
    global _last_boundary, awaited
    turn = stage.turn()
    if turn == _last_boundary or not stage.is_compared():
        return
    is_unbroken, _last_boundary = turn == _last_boundary + 1 and turn not in stage.told.resumed, turn
    updates, awaited = awaited, None

    def differs(entry: Entry, difference: Difference) -> None:
        if entry.kind == "trained" and updates is not None:
            updates.append(difference)
        elif is_unbroken:
            _note_moved(entry, difference)

    found = entries()
    for entry in found.values():
        _followed[entry.tensor] = True
    _running.clear()
    _running.update({name: entry for name, entry in found.items() if entry.kind == "running"})
    follow(f"before {turn}", found, differs)


def _note_moved(entry: Entry, difference: Difference) -> None:
    name = difference.name
    # Ranks but the first often leave a copy that they never use as it was built, and DDP sends them its buffers.
    is_rounding = difference.error <= 2**-22 * difference.size + 1e-4 * difference.reference
    if (stage.is_first_replica() or entry.is_used) and not is_rounding and _reports[name] < _MOST_REPORTS_OF_A_TENSOR:
        _reports[name] += 1
        stage.report.moved.append(Moved(stage.turn(), entry.kind, difference, stage.here(entry.stack)))


@stage.unwatched
def after_update(held: Collection[int], updates: list[Difference]) -> None:
    """Batch norm's statistics are complete by now, and an evaluation may need them before the next turn."""
    tensors = {name: Entry(tensor, "trained") for name, tensor in parameters().items() if id(tensor) in held}

    def differs(entry: Entry, difference: Difference) -> None:
        updates.append(difference) if entry.kind == "trained" else _note_moved(entry, difference)

    follow(f"after {stage.turn()}", {**({} if awaited is not None else tensors), **_running}, differs)
    _shards.update(
        {name: fingerprints.of_tensor(local(one.tensor)) for name, one in tensors.items() if is_distributed(one.tensor)}
    )


def _forward(forward: steps.Forward) -> None:
    global _last_resumed
    # Again at its first training call, because the script may load weights after a first evaluation.
    _start_model(forward.model, forward.with_gradients)
    if not position().backwards and forward.with_gradients:
        start_trained_models()
    turn = stage.turn()
    if forward.with_gradients and (forward.module.training or current_samples.is_fresh(feed().current())):
        begin_turn()
    elif turn in stage.told.resumed and turn not in (_last_resumed, _last_boundary) and stage.is_compared():
        # State has moved in steps that were not compared, and an evaluation is about to use it.
        _last_resumed = turn
        follow(f"resumed {turn}", entries(), None)


def _glance(moment: str) -> None:
    """At what is saved or left at the end. Only one rank may be here, so no shards are gathered."""
    if not (stage.in_range() and _last_boundary + 1 == stage.turn() not in stage.told.resumed):
        return
    if stage.is_first_replica():
        tensors = {name: entry for name, entry in entries().items() if not is_distributed(entry.tensor)}
        known = {name: entry for name, entry in tensors.items() if name in latest and awaited is None}
        follow(moment, known, _note_moved, overwrite=False)
    theirs = {} if stage.told.lead else leads(moment)
    for name, tensor in parameters().items():
        if name in _shards and not _is_the_leads_shard(name, tensor, theirs[name][1] if name in theirs else None):
            stage.note(stage.report.late_shards, name)


def _is_the_leads_shard(name: str, tensor: Tensor, wanted: Saved | None) -> bool:
    is_still = _shards[name] == fingerprints.of_tensor(local(tensor))
    if wanted is None or (is_still and wanted.digest == latest[name].digest):
        return is_still
    if not wanted.is_copied:
        return False
    own = local(tensor).clone()
    saved_tensors.assign(tensor, wanted.load())
    return torch.allclose(own, local(tensor), rtol=1e-5, atol=1e-7)


def _save(call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if position().steps and thread.fetch is None and not thread.module_depth and not _saves[stage.turn()]:
        _saves[stage.turn()] += 1
        kept = dict(latest)
        _glance(f"saved {stage.turn()}")
        latest.update(kept)
    return call(*args, **kwargs)


def _delivered(batch: batches.Batch) -> None:
    if not position().backwards and "loader" in batch.notes:
        start_trained_models()


def _optimizer_built(optimizer: Optimizer) -> None:
    _optimizers.append(weakref.ref(optimizer))
    known = {id(tensor) for tensor in _outside_modules.values()} | {id(t) for _, t in models.all_parameters()}
    for tensor in steps.trained_by(optimizer):
        if id(tensor) not in known:
            name = f"optimizer/tensor {len(_outside_modules) + 1}"
            _outside_modules[name] = tensor
            _start(f"start {name}", {name: Entry(tensor, "trained", steps.optimizer_built_at(optimizer))})


def install() -> None:
    if stage.told.census:
        # Both sides only read their data, at the same time, so no weights are there to compare.
        return
    steps.forward_begins.connect(_forward)
    steps.optimizer_built.connect(_optimizer_built)
    batches.delivered.connect(_delivered)
    stage.finishing.connect(lambda: _glance(f"end {stage.turn()}"))
    intercept("torch.nn.modules.lazy:LazyModuleMixin._infer_parameters", Layer.REPLAY, _materialise)
    for target in ("torch.serialization:save", "safetensors.torch:save_file"):
        intercept(target, Layer.REPLAY, _save)
