"""Gives an epoch a new order where it would repeat an earlier one.

The new order comes from the step count, which all ranks share and which a checkpoint holds.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch.utils.data import DistributedSampler
from torch.utils.weak import WeakIdKeyDictionary

from samerun.inject.intercept import Call, Layer, intercept
from samerun.invariant.keyed import mix
from samerun.loop import draws, loaders
from samerun.loop.batches import Pass
from samerun.loop.draws import Draw
from samerun.loop.generators import state_digest
from samerun.loop.signals import PerReplica, position
from samerun.remedies import generators, loading, noise, notes, progress

_CODE = "repeated-order"
_MOST_REMEMBERED = 100_000

# What decides an order -> the step at which it was first used.
_first_use: PerReplica[dict[Hashable, int]] = PerReplica(dict)
_set_by_script = WeakIdKeyDictionary()
# Of the data sets that the reference reshuffles and this side does not.
_unshuffled_lengths: set[int] = set()
# The script's own shuffles that a check saw repeat. Unmeasured, one might be a split that is made again.
_repeating_lines: set[str] = set()


def _was_used(order: Hashable) -> bool:
    uses = _first_use()
    if len(uses) < _MOST_REMEMBERED:
        uses.setdefault(order, progress.step())
    return uses.get(order, progress.step()) < progress.step()


def _begin(source: Pass) -> None:
    loader = source.loader
    if loading.evaluates(loader):
        return
    for owner in (*loading.samplers_of(loader), loader.dataset):
        is_plain = isinstance(owner, DistributedSampler)
        if is_plain and not owner.shuffle and len(owner.dataset) in _unshuffled_lengths:
            owner.shuffle = True
            notes.changed(_CODE, "the `DistributedSampler` shuffles, as the reference does")
        if not _has_an_epoch(owner):
            continue
        kind = type(owner).__name__, getattr(owner, "num_samples", None), repr(getattr(owner, "seed", None))
        resumed = is_plain and owner not in _set_by_script and not position().steps and progress.step() > 0
        if _was_used((*kind, owner.epoch)) or resumed:
            owner.set_epoch(progress.step())
            _was_used((*kind, owner.epoch))
            notes.changed(_CODE, f"`{kind[0]}.set_epoch` is called where an epoch would repeat an earlier order")


def _has_an_epoch(owner: Any) -> bool:
    # Accelerate sets its own samplers' epoch, just after a pass begins.
    if type(owner).__module__.startswith("accelerate.") or getattr(owner, "shuffle", True) is False:
        return False
    return callable(getattr(owner, "set_epoch", None)) and isinstance(getattr(owner, "epoch", None), int)


def _set_epoch(call: Call, sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    _set_by_script[sampler] = True
    return call(sampler, *args, **kwargs)


def _shuffle(draw: Draw, proceed: Callable[[], Any]) -> Any:
    if draw.kind != "permutation" or not torch.is_grad_enabled():
        return proceed()
    module = draw.caller.f_globals.get("__name__") or ""
    if module != "torch.utils.data.sampler" and (
        module.startswith("torch.") or not _repeating_lines or noise.line_of(draw) not in _repeating_lines
    ):
        return proceed()
    if not generators.is_generator(draw.generator):
        return proceed()
    state = state_digest(draw.generator)
    if not _was_used((draw.caller.f_code, draw.caller.f_lineno, state)):
        return proceed()
    draw.keyed_by = mix(state, progress.step())
    notes.changed(_CODE, "a shuffle that is seeded alike in each epoch gets the step count into its seed")
    # What follows from this generator stays as the script had it.
    result = noise.salted(draw, draw.keyed_by)
    if draw.name != "shuffle":
        draw.run()
    return result


def install(measured: Mapping[str, Any]) -> None:
    _unshuffled_lengths.update(measured.get("order", {}).get("unshuffled", ()))
    _repeating_lines.update(measured.get("order", {}).get("lines", ()))
    loaders.pass_begun.connect(_begin)
    draws.handle(Layer.REMEDY, _shuffle)
    intercept("torch.utils.data:DistributedSampler.set_epoch", Layer.REMEDY, _set_epoch)
