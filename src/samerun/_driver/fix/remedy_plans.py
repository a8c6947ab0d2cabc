"""Turns records, and what the replay measured, into plans for the remedies, and keeps those in a file."""

import bisect
import dataclasses
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from samerun._core import remedies
from samerun._core.errors import SamerunError
from samerun._core.jobs import Remedies
from samerun._core.record import schema
from samerun._core.remedies import BatchChange, Measured, Order, Rates, Scale
from samerun._driver import rules
from samerun._driver.evidence.draw_sites import counterpart, is_per_sample, noise_sites
from samerun._driver.evidence.epochs import paired_loaders, training_loaders
from samerun._driver.evidence.gradients import constant_scale
from samerun._driver.evidence.replicas import disagreements, unequal_at_start
from samerun._driver.evidence.schedules import Course, Pair, courses, pairs
from samerun._driver.records.run import Run, Runs
from samerun._driver.records.stream import Stream
from samerun._driver.rules import frozen_noise, repeated_order, shared_augmentation, shared_noise

# The measurements must fit into an environment variable.
_MOST_POINTS = 256
_NUMBERS_IN_A_POINT = 9
_MOST_NORMS = 256
# A stored batch change has one key that is a keyword in Python.
_STORED_AS = {"old": "from", "new": "to"}


class _Stored(msgspec.Struct):
    codes: tuple[str, ...]
    measured: dict[str, Any]


def plan_for(runs: Runs, codes: Collection[str], side: str = "candidate") -> Remedies:
    """For curing `codes` on one side, and nothing else. `runs` needs a reference; the gradient's scale, a replay.

    A restored global batch keeps the candidate's learning rates, sample for sample, unless a code of the schedule is
    given too. So each cause can be undone alone. The reference only gets the cures that need no reference.
    """
    wanted = [code for code in remedies.CURABLE if code in codes]
    found = {finding.code for finding in rules.judge(runs)[0] if finding.severity != "note"}
    batch = _batch(runs) if "global-batch-changed" in wanted else None
    on_both_sides = Measured(
        noise=_noise(runs),
        augmentation=_pipeline_noise(runs) if "shared-augmentation" in found else None,
        order=_order(runs.reference, runs.candidate) if runs.reference and "repeated-order" in found else None,
    )
    if side == "reference":
        return Remedies(tuple(code for code in wanted if code in (*remedies.SAFE, "frozen-noise")), on_both_sides)
    measured = dataclasses.replace(
        on_both_sides,
        replicas=_tags(runs.candidate.first, unequal_at_start(runs)) if "unsynced-init" in found else [],
        unsynced=_unsynced(runs) if "unsynced-gradients" in found else [],
        scale=_scale(runs, batch is not None) if "gradient-scale" in found else None,
        batch=batch,
        schedule=[_schedule(pair, wanted, batch is not None) for pair in pairs(runs)],
    )
    return Remedies(tuple(wanted), measured)


def plan_like(reference: Run) -> Remedies:
    """With no record of this side, it measures itself against the reference at its first step."""
    stream, alone = reference.first, Runs(reference)
    whole = [name for name, weight in stream.weights.items() if not weight.sharded]
    first = next((detail for detail in stream.all(schema.Detail) if detail.step == 0), None)
    norms = [
        (_tags(stream, [name])[0], (weight, gradient))
        for name in whole
        if first and (weight := first.weights.get(name)) is not None and (gradient := first.gradients.get(name))
    ]
    # What differs between the reference's own ranks is meant to.
    apart = {*unequal_at_start(alone), *_unsynced_names(alone)}
    measured = Measured(
        order=_order(reference),
        replicas=_tags(stream, [name for name in whole if name not in apart and reference.width == reference.world]),
        scale=Scale(first_step=dict(norms[:_MOST_NORMS])),
        schedule=[_course(course, "the reference's") if _is_whole(course) else None for course in courses(reference)],
    )
    return Remedies(tuple(code for code in remedies.CURABLE if code != "global-batch-changed"), measured)


def _tags(stream: Stream, tensors: Collection[str]) -> list[int]:
    return sorted(remedies.tag(name, stream.weights[name].shape) for name in tensors if name in stream.weights)


def _line(stream: Stream, draw: schema.Draws) -> str:
    return next((remedies.line(draw.name, file, line) for file, line, _ in stream.place(draw.site)), "")


def _noise(runs: Runs) -> dict[str, tuple[bool, int | None]]:
    """Only where the sides' batches differ in size does it show which draws grow with the batch.

    Of those that do, only the ones at fault are listed. Any other may be seeded by sample on purpose.
    """
    at_fault = {site.line for site in (*shared_noise.shared_sites(runs), *frozen_noise.frozen_sites(runs))}
    lines: dict[str, set[tuple[bool, int | None]]] = {}
    for site in noise_sites(runs.candidate.first).values():
        twin = counterpart(site, runs.reference)
        if site.first.kind != "dropout" and twin is not None and twin.batch != site.batch:
            lengths = enumerate(zip(site.first.shape, twin.first.shape, strict=False))
            axis = next((n for n, (own, theirs) in lengths if own * twin.batch == theirs * site.batch), None)
            grows = is_per_sample(site, twin, runs.candidate.width)
            if not grows or site.line in at_fault:
                lines.setdefault(_line(site.stream, site.first), set()).add((grows, axis))
    # A helper's line may draw for the samples in one call, and for all ranks in another.
    return {line: found.pop() for line, found in lines.items() if len(found) == 1}


def _pipeline_noise(runs: Runs) -> list[str]:
    """The lines of collate functions and streams that repeat themselves, and that draw for each sample."""
    stream, lines = runs.candidate.first, set()
    for epochs, references in paired_loaders(runs.candidate, runs.reference):
        repeating = [found[0] for found in shared_augmentation.repeats(epochs, references)]
        if (source := epochs[0].first.source) and source.iterable:
            seeds = {stream.place(draw.seed_site, 4) for draw in repeating}
            drawn = (draw for batch in epochs[0].first.batches[:8] for draw in batch.draws if draw.kind == "noise")
            lines |= {_line(stream, draw) for draw in drawn if stream.place(draw.seed_site, 4) in seeds}
        else:
            lines |= {_line(stream, d) for d in repeating if shared_augmentation.grows(d, epochs, references)}
    return sorted(lines)


def _order(reference: Run, candidate: Run | None = None) -> Order | None:
    """None unless the reference was seen to reshuffle."""
    reshuffles = [repeated_order.reshuffles(epochs) for epochs in training_loaders(reference)]
    if not any(reshuffles):
        return None
    fixed = [
        source.own_length if (source := epochs[0].first.source) else None
        for run in filter(None, (reference, candidate))
        for epochs, is_reshuffled in zip(training_loaders(run), reshuffles, strict=False)
        if not is_reshuffled
    ]
    if candidate is None:
        return Order(fixed=fixed)
    stream = candidate.first
    unshuffled = [
        source.own_length
        for own, theirs in paired_loaders(candidate, reference)
        if (source := own[0].first.source) and theirs and (trusted := theirs[0].first.source)
        if trusted.shuffles and not source.shuffles
    ]
    shuffles = [draw for draw in stream.all(schema.Draws) if draw.kind == "permutation"]
    shuffles += [draw for batch in stream.training for draw in batch.draws if draw.kind == "permutation"]
    by_hand = any(not (s := loader[0].first.source) or not s.shuffles for loader in training_loaders(candidate))
    # With rows that are held out, a permutation that repeats may be the split.
    epoch = max(loader[0].size for loader in training_loaders(candidate))
    lines = {_line(stream, draw) for draw in shuffles if by_hand and math.prod(draw.shape) <= epoch * 1.05}
    return Order(unshuffled, fixed, sorted(lines))


def _unsynced_names(runs: Runs) -> set[str]:
    return {name for found in disagreements(runs, lambda detail: detail.gradients) for name in found.names}


def _unsynced(runs: Runs) -> list[int]:
    stream = runs.candidate.first
    apart = _unsynced_names(runs)
    # Equal norms prove little, as of a gradient that was still zero, and averaging equal gradients is harmless.
    models = {name.partition("/")[0] for name in apart}
    weights = stream.weights.items()
    trained = [name for name, w in weights if name.partition("/")[0] in models and not (w.buffer or w.sharded)]
    theirs = runs.reference.first.weights if runs.reference else {}
    whole = [name for name in trained if name in theirs and theirs[name].shape == stream.weights[name].shape]
    return _tags(stream, whole if len(apart) > len(trained) / 2 else apart)


def _scale(runs: Runs, batch_restored: bool) -> Scale | None:
    replay = runs.replay
    # A summed loss grows with the batch, so a factor that was measured at another batch no longer holds.
    if replay is None or (batch_restored and replay.repetition != 1):
        return None
    scale, step = constant_scale(replay), replay.first_difference
    if scale is None or step is None:
        return None
    ratio, tensors = scale
    whole = Scale(1 / ratio, runs.candidate.world)
    if all(tensor.is_multiple(tensors[0].ratio) for tensor in step.gradients):
        return whole
    off = {tensor.name for later in replay.steps for tensor in later.gradients if tensor.differs}
    return dataclasses.replace(whole, tensors=_tags(runs.candidate.first, off)) if off else whole


def _batch(runs: Runs) -> BatchChange | None:
    """Only where every training loader has one batch size, and the reference's global batch divides evenly."""
    ratio = next((pair.batch_ratio for pair in pairs(runs) if pair.batch_ratio and pair.batch_ratio != 1), None)
    shares = [loader[0].first for loader in training_loaders(runs.candidate)]
    sizes = {batch.size for share in shares for batch in share.batches[:-1] or share.batches}
    if ratio is None or len(sizes) != 1 or not all(share.source for share in shares):
        return None
    size = sizes.pop()
    if not math.isclose(size / ratio, round(size / ratio)):
        return None
    lengths = [share.source.own_length for share in shares if share.source]
    return BatchChange(size, round(size / ratio), lengths, runs.candidate.world)


def _is_whole(course: Course) -> bool:
    return course.run.finished and bool(course.steps[-1].samples) and bool(course.steps[-1].rates)


def _schedule(pair: Pair, codes: Collection[str], batch_restored: bool) -> Rates | None:
    theirs, own = pair.reference, pair.candidate
    if not (_is_whole(theirs) and _is_whole(own)) or pair.follows_a_metric:
        return None
    # A run of a fixed number of steps gets shorter with its batch.
    same_length = batch_restored and abs(own.count - theirs.count) <= 1
    samples = _samples(theirs) if same_length else _samples(own)
    peak = theirs.peak if "learning-rate-changed" in codes else own.peak
    if any(code in codes for code in remedies.SCHEDULE):
        followed = _course(theirs, "the reference's", samples, peak)
    elif batch_restored:
        followed = _course(own, "this side's recorded", samples, peak)
    else:
        return None
    return dataclasses.replace(followed, batch=theirs.global_batch)


def _samples(course: Course) -> int:
    return course.steps[-1].samples * course.run.width


def _course(course: Course, whose: str, samples: int | None = None, peak: float | None = None) -> Rates:
    """The learning rates against samples, stretched to a run of `samples` and scaled to `peak`."""
    stretch = course.run.width * (samples or _samples(course)) / _samples(course)
    height = peak / course.peak if peak and course.peak else 1.0
    points = [[(s.samples - s.batch / 2) * stretch, *(rate * height for rate in s.rates)] for s in course.steps]
    return Rates(_thinned(points, course.rates), course.global_batch, whose)


def _thinned(points: list[list[float]], rates: list[float]) -> list[list[float]]:
    """Keeps adding the point that a line through those kept misses by most, so that corners and drops survive."""
    most = _MOST_POINTS // math.ceil(len(points[0]) / _NUMBERS_IN_A_POINT)
    if len(points) <= most:
        return points

    def worst(low: int, high: int) -> tuple[float, int]:
        slope = (rates[high] - rates[low]) / (points[high][0] - points[low][0] or 1)
        misses = (
            (abs(rates[low] + slope * (points[n][0] - points[low][0]) - rates[n]), n) for n in range(low + 1, high)
        )
        return max(misses, default=(0.0, low))

    kept, gaps = [0, len(points) - 1], {0: worst(0, len(points) - 1)}
    while len(kept) < max(most, 2) and (miss := max(gaps.values()))[0] > 1e-9 * max(rates):
        place = bisect.bisect(kept, miss[1])
        kept.insert(place, miss[1])
        gaps.update({kept[n]: worst(kept[n], kept[n + 1]) for n in (place - 1, place)})
    return [points[n] for n in kept]


def save(plan: Remedies, file: Path) -> None:
    measured = {name: value for name, value in msgspec.to_builtins(plan.measured).items() if value is not None}
    if batch := measured.get("batch"):
        measured["batch"] = {_STORED_AS.get(name, name): value for name, value in batch.items()}
    file.write_bytes(msgspec.json.encode({"codes": plan.codes, "measured": measured}))


def load(file: Path) -> Remedies:
    try:
        stored = msgspec.json.decode(file.read_bytes(), type=_Stored)
        if isinstance(batch := stored.measured.get("batch"), dict):
            batch.update({name: batch.get(key) for name, key in _STORED_AS.items()})
        return Remedies(stored.codes, msgspec.convert(stored.measured, Measured, str_keys=True))
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise SamerunError(f"Cannot read {file}: {error}. Make it again with `check --fix --keep`.") from error
