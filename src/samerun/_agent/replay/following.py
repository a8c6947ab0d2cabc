"""Keeps a run's tensors on the lead's path: the lead saves them, and any other run compares, and then overwrites."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from samerun._agent.replay import loaded_weights, redrawing, saved_tensors, stage
from samerun._agent.replay.saved_tensors import Saved
from samerun._agent.user_code import Stack
from samerun._core.replay import Difference, Start
from samerun._tensors import fingerprints
from samerun._tensors.access import is_at_hand

# Of a tensor's norm. So far, a run may drift from a lead that left it no copy.
_DRIFT = 1e-6
# From a pin, whose run may have had other kernels. What is worked out from activations is rounded more than a weight.
_DRIFT_FROM_A_PIN, _DRIFT_OF_STATE = 1e-5, 1e-4
_GLIMPSE = 4096
_BY_CHANCE = 1e-7


class Entry(NamedTuple):
    """`kind` is "trained", "running" for batch norm's statistics, or one of `state.Kept`'s."""

    tensor: Tensor
    kind: str
    stack: Stack = ()
    # It is a weight of a model that this rank calls.
    is_used: bool = True


Listener = Callable[[Entry, Difference], None]

# The lead's value of each tensor when it was last compared.
latest: dict[str, Saved] = {}
_own_digests: dict[str, int] = {}
# How far each fold was from the lead's when it was last compared.
_offsets: dict[str, Tensor] = {}
_glimpses: dict[str, tuple[int, int]] = {}


@stage.unwatched
def follow(moment: str, tensors: Mapping[str, Entry], differs: Listener | None, overwrite: bool = True) -> None:
    """The one place where a tensor is given the lead's values."""
    still = {name for name, entry in tensors.items() if _stands_still(name, entry, overwrite)}
    read = saved_tensors.read({name: entry.tensor for name, entry in tensors.items() if name not in still})
    read = _noting_the_loaded(read, tensors) if moment.startswith("start") else read
    if stage.told.lead:
        saved = {name: _lead(moment, name, tensors[name], values) for name, values in read}
        saved |= {name: latest[name] for name in still}
        saved_tensors.publish(moment, {f"{entry.kind} {name}": saved[name] for name, entry in tensors.items()})
        return
    theirs = leads(moment)
    moved = {
        name: tensors[name].tensor for name in still if name in theirs and theirs[name][1].digest != latest[name].digest
    }
    stage.report.kinds.update({name: theirs[name][0] for name in still if name in theirs})
    for name, values in itertools.chain(read, saved_tensors.read(moved)):
        if name not in theirs or theirs[name][1].shape != list(values.shape):
            _note_movement(name, tensors[name], values)
            continue
        kind, wanted = theirs[name]
        entry, before = tensors[name]._replace(kind=kind), None if moment.startswith("start") else latest.get(name)
        stage.report.kinds[name] = kind
        is_first = name not in latest
        if wanted.is_redrawn:
            _redraw(name, entry, values, wanted)
            continue
        if overwrite:
            latest[name] = wanted
        if is_first and not wanted.is_copied and kind == "trained" and entry.tensor.requires_grad:
            values = _perturbed(name, entry, values, stage.told.perturbation or stage.told.leads_perturbation)
        if stage.told.perturbation and kind == "trained":
            if wanted.is_copied:
                nudged = saved_tensors.perturb(wanted.load(), stage.told.perturbation, f"{moment} {name}")
                saved_tensors.assign(entry.tensor, nudged)
        elif fingerprints.of_tensor(values) != wanted.digest or name in _offsets:
            _compare(name, entry, values, wanted, before, differs, overwrite and kind != "loose")


def _redraw(name: str, entry: Entry, values: Tensor, wanted: Saved) -> None:
    if (origin := redrawing.origin_of(values)) is None or origin.mark != wanted.mark:
        _compare(name, entry, values, wanted, None, None, overwrite=False)
        values = redrawing.redraw(entry.tensor, values, wanted, stage.told.perturbation)
    latest[name] = saved_tensors.pinned(values, "weights")
    _offsets.pop(name, None)


def _noting_the_loaded(
    read: Iterator[tuple[str, Tensor]], tensors: Mapping[str, Entry]
) -> Iterator[tuple[str, Tensor]]:
    for name, values in read:
        if loaded_weights.is_loaded(values):
            stage.report.loaded[name] = not tensors[name].tensor.requires_grad
        yield name, values


def _stands_still(name: str, entry: Entry, may_glimpse: bool) -> bool:
    """A large frozen weight is only read through at the start, at the end, and where a glimpse shows a change."""
    tensor = entry.tensor
    if not (stage.told.folds and entry.kind == "weight" and is_at_hand(tensor)) or tensor.is_inference():
        return False
    before, _glimpses[name] = _glimpses.get(name), (tensor._version, fingerprints.of_tensor(tensor, _GLIMPSE))
    return may_glimpse and name in latest and before == _glimpses[name]


def _lead(moment: str, name: str, entry: Entry, values: Tensor) -> Saved:
    told = stage.told
    if name not in latest and entry.kind == "trained" and (entry.tensor.requires_grad or not told.folds):
        values = _perturbed(name, entry, values, told.perturbation)
    is_start = name not in latest or moment.startswith("start")
    copy = name in told.copied_throughout or (is_start and name in told.copied_at_start)
    first = redrawing.origin_of(values) if told.pin and is_start else None
    if told.pin and is_start and first is None and redrawing.wants(entry.tensor, values, entry.kind == "trained"):
        first = saved_tensors.pinned(values, "weights", with_moments=True)._replace(is_redrawn=True)
        values = redrawing.redraw(entry.tensor, values, first)
    kept = _keep(name, entry, saved_tensors.save("weights", moment, name, values, copy))
    return first or kept


def _perturbed(name: str, entry: Entry, values: Tensor, size: float) -> Tensor:
    if size:
        saved_tensors.assign(entry.tensor, values := saved_tensors.perturb(values.clone(), size, name))
    return values


def _compare(
    name: str,
    entry: Entry,
    values: Tensor,
    wanted: Saved,
    before: Saved | None,
    differs: Listener | None,
    overwrite: bool,
) -> None:
    is_folded = wanted.moments is not None
    own, given = (wanted.fold_like(values, "weights"), wanted.load_fold()) if is_folded else (values, wanted.load())
    if before is None:
        _note_start(
            name,
            entry,
            values,
            saved_tensors.difference(name, own, given),
            wanted.moments or saved_tensors.moments(given),
        )
    elif differs is not None and before.shape == wanted.shape and (before.moments is not None) == is_folded:
        # An earlier difference that could not be overwritten is not this move's.
        moved = own - _offsets[name] if name in _offsets else own
        if wanted.sums and (name in stage.report.uncopied_at_start or name in stage.report.uncopied_later):
            # The last is the norm, in which an earlier difference does not add up.
            moved[-1] = given[-1]
        differs(entry, saved_tensors.difference(name, moved, given, before.load_fold() if is_folded else before.load()))
    if overwrite and wanted.is_copied:
        saved_tensors.assign(entry.tensor, wanted.load() if is_folded else given)
        _offsets.pop(name, None)
    elif overwrite:
        _offsets[name] = own - given
        is_known = name in stage.report.uncopied_at_start
        if not (is_known or _is_near(entry, saved_tensors.norm(_offsets[name]), saved_tensors.norm(given))):
            (stage.report.uncopied_later if before else stage.report.uncopied_at_start)[name] = values.numel()
            if entry.is_used:
                why = "a pin holds no copy to make them equal with" if wanted.sums else "are too large to be made equal"
                stage.note(stage.report.doubts, f"the sides' weights differ, and {why}")


def _is_near(entry: Entry, drift: float, size: float) -> bool:
    if stage.told.pin is None:
        return drift <= _DRIFT * size
    # Ranks but the first keep statistics of their own, and often leave a copy that they never use as it was built.
    if not stage.is_first_replica() and (entry.kind == "running" or not entry.is_used):
        return True
    return drift <= (_DRIFT_FROM_A_PIN if entry.kind == "trained" else _DRIFT_OF_STATE) * size


def leads(moment: str) -> dict[str, tuple[str, Saved]]:
    """By name, with their kinds. A lead that only evaluates a model has one start of it."""
    listed = (
        saved_tensors.saved(moment)
        or (moment.endswith(" True") and saved_tensors.saved(moment.replace(" True", " False")))
        or {}
    )
    return {key.partition(" ")[2]: (key.partition(" ")[0], saved) for key, saved in listed.items()}


def _keep(name: str, entry: Entry, saved: Saved) -> Saved:
    if name in latest and latest[name] is not saved and entry.kind in ("copy", "weight"):
        stage.note(stage.report.moving, name)
    latest[name], stage.report.kinds[name] = saved, entry.kind
    if entry.kind in ("copy", "weight") and (frame := stage.here(entry.stack)):
        stage.report.places.setdefault(name, frame)
    return saved


def _note_movement(name: str, entry: Entry, values: Tensor) -> None:
    """Of state that the lead does not have."""
    if entry.kind == "weight" and _own_digests.setdefault(name, digest := fingerprints.of_tensor(values)) != digest:
        stage.note(stage.report.moving, name)
        if frame := stage.here(entry.stack):
            stage.report.places.setdefault(name, frame)


def _note_start(name: str, entry: Entry, own: Tensor, found: Difference, theirs: tuple[float, float]) -> None:
    if entry.kind == "loose" or not stage.is_first_replica() or not (count := own.numel()):
        return
    means, deviations = zip(theirs, saved_tensors.moments(own), strict=True)
    spread = deviations[0] * deviations[1]
    correlation = (found.product / count - means[0] * means[1]) / spread if spread else 0.0
    if stage.told.pin:
        # Its few sums only tell apart what is far nearer than two draws would be.
        apart = math.sqrt(count / 2) * math.hypot(*deviations)
        correlation = float(found.error < apart * _BY_CHANCE ** (1 / min(stage.told.pin.width, count)))
    error = found.error / (found.reference or found.own or 1.0)
    start = Start(
        name,
        entry.kind,
        error,
        correlation,
        count,
        (means[0], means[1]),
        (deviations[0], deviations[1]),
        stage.here(entry.stack),
    )
    stage.report.starts = [*(other for other in stage.report.starts if other.name != name), start]
