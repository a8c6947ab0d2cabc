"""Verifies, at the model's inputs, that two runs saw the same rows, however each padded and divided them."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samerun._core.replay import Input, Report

_SLACK = 1e-5

Array = np.ndarray[Any, Any]
Loaded = list[tuple[list[int], Array]]


@dataclass
class Alignment:
    """Each problem is a reason. `placed` is whether every row is also where the plan put it."""

    unconfirmed: str | None = None
    contradicted: str | None = None
    placed: bool = True
    # Samples of several lengths were joined along one axis, as graphs and packed sequences are.
    ragged: bool = False
    # The first input that is not the same rows: the reference's, and the candidate's.
    differing: tuple[list[Input], list[Input]] | None = None


def _grouped(reports: list[Report]) -> dict[tuple[int, str], list[Input]]:
    groups = collections.defaultdict(list)
    for report in reports:
        for given in report.inputs:
            groups[given.step, given.key].append(given)
    return groups


def verify(lead: list[Report], other: list[Report]) -> Alignment:
    theirs, own = _grouped(lead), _grouped(other)
    alignment = Alignment()
    confirmed, placed = set(), set()
    for (step, key), inputs in own.items():
        if (step, key) not in theirs:
            continue
        sides = [[(given.ids, np.load(given.file)) for given in side] for side in (theirs[step, key], inputs)]
        match = _match(*sides)
        alignment.ragged |= match == "indices"
        if match in ("placed", "unplaced"):
            confirmed.add(step)
            placed.update([step] * (match == "placed"))
        elif match is None and not inputs[0].optional and alignment.contradicted is None:
            alignment.differing = theirs[step, key], inputs
            at = f" at {Path(inputs[0].at[0]).name}:{inputs[0].at[1]}" if inputs[0].at else ""
            alignment.contradicted = (
                f"in step {step + 1}, the sides' inputs{at} are not the same rows, although both were given the same "
                "samples; something there depends on the rank or on the rest of the batch"
            )
    # A step may be fed by another model alone, as a critic is by a generator.
    fed = {step for (step, _), inputs in (*own.items(), *theirs.items()) if not inputs[0].optional}
    if not confirmed or fed - confirmed:
        alignment.unconfirmed = alignment.contradicted or (
            "the model's inputs could not be matched between the sides; load batches with a DataLoader, and call the "
            "same modules on both"
        )
    alignment.placed = bool(placed) and fed <= placed
    return alignment


def _match(theirs: Loaded, own: Loaded) -> str | None:
    arrays = [array for _, array in (*theirs, *own)]
    if len({array.ndim for array in arrays}) > 1:
        return None
    axes = [axis for axis in range(arrays[0].ndim) if all(a.shape[axis] == len(ids) for ids, a in (*theirs, *own))]
    paddings = list(_paddings(arrays))
    found = None
    for axis in axes:
        if _same_corners(theirs, own, axis):
            return "placed" if not _is_constant(arrays) else "constant"
        for padding in paddings:
            rows = [_signatures(side, axis, padding) for side in (theirs, own)]
            if _equal(*rows):
                return "placed" if not _is_constant(arrays) else "constant"
            if _equal(*([(0, *row[1:]) for row in side] for side in rows)):
                found = "unplaced"
    if found or _is_shared(arrays):
        return found or "shared"
    if not axes and _same_views(theirs, own):
        return "placed" if not _is_constant(arrays) else "constant"
    # Rows that were flattened or packed together can only be compared as a bag of values.
    if not axes and any(_same_values(theirs, own, padding) for padding in paddings):
        return "unplaced"
    return "indices" if _same_offsets(theirs, own) or (not axes and _same_up_to_offsets(theirs, own)) else None


def _same_views(theirs: Loaded, own: Loaded) -> bool:
    """Several views of the batch, one after the other, as crops are joined for one forward pass."""
    if any(len(array) % len(ids) for ids, array in (*theirs, *own)):
        return False
    viewed = [
        [(ids, array.reshape(len(array) // len(ids), len(ids), -1)) for ids, array in side] for side in (theirs, own)
    ]
    return _equal(*(_signatures(side, 1, None) for side in viewed))


def _same_offsets(theirs: Loaded, own: Loaded) -> bool:
    """Where each sample starts in a joined tensor, with or without the last one's end."""
    lengths: list[dict[int, int]] = [{}, {}]
    for found, side in zip(lengths, (theirs, own), strict=True):
        for ids, array in side:
            if array.dtype.kind != "i" or array.shape not in ((len(ids),), (len(ids) + 1,)) or array[0]:
                return False
            found.update(zip(ids, np.diff(array).tolist(), strict=False))
    common = lengths[0].keys() & lengths[1].keys()
    return bool(common) and all(lengths[0][sample] == lengths[1][sample] > 0 for sample in common)


def _same_up_to_offsets(theirs: Loaded, own: Loaded) -> bool:
    """Indices into a joined tensor move with a sample's place in it, but each still occurs as often."""
    if any(array.dtype.kind != "i" for _, array in (*theirs, *own)):
        return False
    counts = [np.concatenate([np.unique(array, return_counts=True)[1] for _, array in side]) for side in (theirs, own)]
    return np.array_equal(np.sort(counts[0]), np.sort(counts[1])) and len(np.unique(counts[0])) + counts[0].max() > 2


def _same_corners(theirs: Loaded, own: Loaded, axis: int) -> bool:
    """Rows of other lengths agree where both reach. A shift by one token cuts only the longest row short."""
    known: dict[int, list[Array]] = collections.defaultdict(list)
    for ids, array in theirs:
        for sample, row in zip(ids, np.moveaxis(array, axis, 0), strict=True):
            known[sample].append(row)

    def agree(one: Array, other: Array) -> bool:
        corner = tuple(slice(min(lengths)) for lengths in zip(one.shape, other.shape, strict=True))
        longer = one if one.size > other.size else other
        beyond = np.ones(longer.shape, dtype=bool)
        beyond[corner] = False
        return np.array_equal(one[corner], other[corner]) and len(np.unique(longer[beyond])) <= 2

    rows = [pair for ids, array in own for pair in zip(ids, np.moveaxis(array, axis, 0), strict=True)]
    return {sample for sample, _ in rows} == known.keys() and all(
        any(agree(row, other) for other in known[sample]) for sample, row in rows
    )


def _is_constant(arrays: list[Array]) -> bool:
    return all(array.min() == array.max() for array in arrays)


def _paddings(arrays: list[Array]) -> Iterator[float | None]:
    yield None
    ends = collections.Counter(
        value for a in arrays for end in (0, -1) for value in a.reshape(len(a), -1)[:, end].tolist()
    )
    yield from dict.fromkeys([0, *(value for value, count in ends.most_common(3) if count > 1)])


def _kept(array: Array, padding: float | None) -> Array:
    values = np.nan_to_num(array.reshape(-1).astype(np.float64), nan=0.0, posinf=1e30, neginf=-1e30)
    return values if padding is None else values[array.reshape(-1) != padding]


def _signatures(side: Loaded, axis: int, padding: float | None) -> list[tuple[int, float, float]]:
    """For each row: its id, a sum that depends on its values and their order, and its norm."""
    rows = []
    for ids, array in side:
        weights = np.cos(np.arange(1, array.size // len(ids) + 1) * 1.618)
        for sample, row in zip(ids, np.moveaxis(array, axis, 0), strict=True):
            values = _kept(row, padding)
            rows.append((sample, float(values @ weights[: len(values)]), float(np.linalg.norm(values))))
    return rows


def _repeats(one: int, other: int) -> tuple[int, int] | None:
    """A side whose batch was filled by repetition, or whose ranks share their samples, has each row several times."""
    common = math.gcd(one, other)
    return (other // common, one // common) if common and max(one, other) // common <= 1024 else None


def _equal(one: list[tuple[int, float, float]], other: list[tuple[int, float, float]]) -> bool:
    repeats = _repeats(len(one), len(other))
    if repeats is None:
        return False
    pairs = zip(sorted(one * repeats[0]), sorted(other * repeats[1]), strict=True)
    return all(a[0] == b[0] and abs(a[1] - b[1]) <= _SLACK * max(a[2], b[2]) for a, b in pairs)


def _is_shared(arrays: list[Array]) -> bool:
    """Such as a causal mask or positions: every batch's is a corner of the same tensor."""
    corner = tuple(slice(min(lengths)) for lengths in zip(*(array.shape for array in arrays), strict=True))
    return all(np.array_equal(array[corner], arrays[0][corner]) for array in arrays)


def _same_values(theirs: Loaded, own: Loaded, padding: float | None) -> bool:
    bags = [np.sort(np.concatenate([_kept(array, padding) for _, array in side])) for side in (theirs, own)]
    repeats = _repeats(*map(len, bags))
    if repeats is None or max(repeats) > 64:
        return False
    return bool(np.allclose(bags[0].repeat(repeats[0]), bags[1].repeat(repeats[1]), rtol=_SLACK, atol=1e-7))
