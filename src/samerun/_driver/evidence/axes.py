"""Tells whether batches that no loader took apart have their samples on the second axis, as time-first ones do."""

import statistics

from samerun._driver.records.stream import Stream

_BATCHES = 8


def columns(one: Stream, other: Stream) -> tuple[int, int] | None:
    """The samples in a batch of each. Rows were counted along the first axis, so None where that one holds them."""
    sides = [[batch.shape for batch in stream.training[:_BATCHES]] for stream in (one, other)]
    if not all(side and all(len(shape) > 1 for shape in side) for side in sides):
        return None
    if any(shape[1:] != side[0][1:] for side in sides for shape in side):
        return None
    own, theirs = sides[0][0], sides[1][0]
    if own[1] == theirs[1] or own[2:] != theirs[2:] or not (own[1] and theirs[1]):
        return None
    lengths = [[shape[0] for shape in side] for side in sides]
    # Windows of random length need not be the same ones on both sides.
    varying = all(len(set(side)) > 2 for side in lengths)
    alike = varying and 0.75 < statistics.fmean(lengths[0]) / statistics.fmean(lengths[1]) < 1.33
    return (own[1], theirs[1]) if own[0] == theirs[0] or alike else None
