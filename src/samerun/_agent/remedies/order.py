"""Gives an epoch a new order where it would repeat an earlier one, and the reference's would not.

An order may be fixed on purpose, so without such a reference it stays. The new order comes from the step count, which
all ranks share and which a checkpoint holds.
"""

from collections.abc import Callable, Hashable, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from samerun._agent.hooks.intercept import Layer
from samerun._agent.loop import draws, loaders
from samerun._agent.loop.batches import Pass
from samerun._agent.loop.draws import Draw
from samerun._agent.loop.generators import state_digest
from samerun._agent.loop.loaders import is_a_frameworks
from samerun._agent.loop.signals import PerReplica, position
from samerun._agent.noise import keyed_draws, reseeding
from samerun._agent.remedies import loading, notes, progress, sample_noise
from samerun._core.remedies import Measured, Order
from samerun._tensors.keyed import mix

_CODE = "repeated-order"
_MOST_REMEMBERED = 100_000


_reference: Order | None = None
# What decides an order -> the step at which it was first used.
_first_use: PerReplica[dict[Hashable, int]] = PerReplica(dict)


def _was_used(order: Hashable) -> bool:
    uses = _first_use()
    if len(uses) < _MOST_REMEMBERED:
        uses.setdefault(order, progress.step())
    return uses.get(order, progress.step()) < progress.step()


def _may_reshuffle(data: Any) -> bool:
    if _reference is not None and (len(data) if isinstance(data, Sized) else None) not in _reference.fixed:
        return True
    notes.could_not(
        _CODE,
        "an epoch repeats an earlier one's order. That may be meant, so it stays unless `--like` gives a reference "
        "that reshuffles. If it is not, call `sampler.set_epoch(epoch)`, or seed the shuffle only once",
    )
    return False


def _begin(source: Pass) -> None:
    loader = source.loader
    if loading.evaluates(loader):
        return
    for owner in (*loaders.samplers_of(loader), loader.dataset):
        is_unshuffled = isinstance(owner, DistributedSampler) and not owner.shuffle
        if is_unshuffled and _reference and len(owner.dataset) in _reference.unshuffled:
            owner.shuffle = True
            notes.changed(_CODE, "the `DistributedSampler` shuffles, as the reference does")
        if not _has_an_epoch(owner):
            continue
        kind = type(owner).__name__, getattr(owner, "num_samples", None), repr(getattr(owner, "seed", None))
        resumed = loading.is_never_advanced(owner) and not position().steps and progress.step() > 0
        if (_was_used((*kind, owner.epoch)) or resumed) and _may_reshuffle(loader.dataset):
            owner.set_epoch(progress.step())
            _was_used((*kind, owner.epoch))
            notes.changed(_CODE, f"`{kind[0]}.set_epoch` is called where an epoch would repeat an earlier order")


def _has_an_epoch(owner: Any) -> bool:
    # A framework sets its own samplers' epoch, just after a pass begins.
    if is_a_frameworks(owner) or getattr(owner, "shuffle", True) is False:
        return False
    return callable(getattr(owner, "set_epoch", None)) and isinstance(getattr(owner, "epoch", None), int)


def _shuffle(draw: Draw, proceed: Callable[[], Any]) -> Any:
    if draw.kind != "permutation" or not torch.is_grad_enabled() or not reseeding.is_generator(draw.generator):
        return proceed()
    module = draw.caller.f_globals.get("__name__") or ""
    is_samplers = module == "torch.utils.data.sampler"
    lines = _reference.lines if _reference and not module.startswith("torch.") else []
    if not (is_samplers or (lines and sample_noise.line_of(draw) in lines)):
        return proceed()
    state = state_digest(draw.generator)
    if not _was_used((draw.caller.f_code, draw.caller.f_lineno, state)):
        return proceed()
    if is_samplers and not _may_reshuffle(getattr(draw.caller.f_locals.get("self"), "data_source", None)):
        return proceed()
    draw.keyed_by = mix(state, progress.step())
    notes.changed(_CODE, "a shuffle that is seeded alike in each epoch gets the step count into its seed")
    # What follows from this generator stays as the script had it.
    result = keyed_draws.salted(draw, draw.keyed_by)
    if draw.name != "shuffle":
        draw.run()
    return result


def install(measured: Measured) -> None:
    global _reference
    _reference = measured.order
    loaders.pass_begun.connect(_begin)
    draws.handle(Layer.REMEDY, _shuffle)
