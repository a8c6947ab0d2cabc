"""Works out from the records which sample each rank gets in each step, and which draws to neutralise."""

import itertools
import math
import random
from collections.abc import Hashable
from dataclasses import dataclass

from samerun.evidence.axes import columns
from samerun.evidence.epochs import contents, shares_by_loader
from samerun.evidence.noise import batch_sizes, counterpart, is_per_sample, noise_sites
from samerun.evidence.schedules import courses
from samerun.record import schema
from samerun.record.run import Run, Runs
from samerun.record.stream import Stream
from samerun.replay.exchange import Deal, NoisePlace

# Ids by replica, and then by micro-batch.
Layout = list[list[list[int]]]


class Unproven(Exception):
    """The replay cannot conclude. The message says why, and what the user can do."""


@dataclass
class Plan:
    steps: int
    reference: list[list[Deal]]
    candidate: list[list[Deal]]
    # The same samples in each step, on other ranks and in other micro-batches.
    redealt: list[list[Deal]] | None
    # Each rank's second micro-batch has some of its first's samples again, in other places and other company.
    recurring: list[list[Deal]]
    noise: list[NoisePlace]
    repetition: float
    axis: int
    already_aligned: bool
    reference_is_split: bool
    # Steps that are only replayed to get to later ones.
    ignored: frozenset[int] = frozenset()


def make_plan(reference: Run, candidate: Run, wanted: int, in_all: bool = False) -> Plan:
    """`wanted` counts the steps of each optimizer or, with `in_all`, of all together."""
    sides = (reference, candidate)
    if any(run.first.parallel("pipeline") for run in sides):
        raise Unproven("it does not cover pipeline parallelism")
    steps = _steps(reference, candidate, wanted, in_all)
    batches = [[_batches(stream, steps) for stream in run.replicas] for run in sides]
    loaders = {len(rank) for side in batches for rank in side}
    if loaders == {0}:
        raise Unproven("no samples were seen going into a module; pass the batch to the model as tensors")
    if len(loaders) > 1:
        raise Unproven("the sides do not train from the same number of loaders, so their samples cannot be paired")
    axis = int(columns(reference.first, candidate.first) is not None)
    layouts: list[list[Layout]] = [[], [], []]
    ratios, aligned = [], not axis
    ids = itertools.count()
    for loader in range(loaders.pop()):
        dealt: list[Layout] = [[[] for _ in side] for side in (*batches, batches[1])]
        for step in range(steps):
            groups = [[[b for b in rank[loader] if b.step == step] for rank in side] for side in batches]
            sizes = [[[b.shape[axis] if axis else b.size for b in rank] for rank in side] for side in groups]
            totals = [sum(map(sum, side)) for side in sizes]
            if not any(totals):
                continue
            pool = [next(ids) for _ in range(_pool_size(totals, sizes))]
            slots = [[pool[slot * len(pool) // total] for slot in range(total)] for total in totals]
            natural = _natural_order(groups, pool)
            aligned &= natural is not None
            slots[1] = natural or slots[1]
            slots.append(random.Random(step).sample(slots[1], len(slots[1])))
            for layout, order, side in zip(dealt, slots, (*sizes, sizes[1]), strict=True):
                _append(layout, order, side)
            ratios.append(totals[1] / totals[0])
        for side_layouts, layout in zip(layouts, dealt, strict=True):
            side_layouts.append(layout)
    theirs, own, redealt = (_deals(run, layout) for run, layout in zip((*sides, candidate), layouts, strict=True))
    is_split = [run.width > 1 or any(step.micro_batches > 1 for step in run.first.steps[:steps]) for run in sides]
    return Plan(
        steps=steps,
        reference=theirs,
        candidate=own,
        redealt=redealt if is_split[1] else None,
        recurring=_deals(candidate, [[_recurring(rank) for rank in layout] for layout in layouts[1]]),
        noise=_noise(Runs(candidate, reference)),
        repetition=max(ratios, key=lambda ratio: abs(math.log(ratio))),
        axis=axis,
        already_aligned=aligned,
        reference_is_split=is_split[0],
    )


def _steps(reference: Run, candidate: Run, each: int, in_all: bool) -> int:
    """Enough for every optimizer to take its steps, where they take turns."""
    streams = [stream for run in (reference, candidate) for stream in run.replicas]
    available = min(stream.skim.step if stream.skim else stream.status.steps for stream in streams)
    wanted = each if in_all else max(course.steps[:each][-1].index + 1 for course in courses(reference))
    steps = min(available, wanted, 8 * each)
    orders = [[step.optimizer for step in run.first.steps[:steps]] for run in (reference, candidate)]
    if not steps or orders[0] != orders[1]:
        raise Unproven("the sides do not step their optimizers in the same order")
    return steps


def disk_for(reference: Run, steps: int) -> int:
    """In bytes: the initial weights, and each step's gradients and weights."""
    return sum(tensor_bytes(reference)) * (2 * steps + 1)


def tensor_bytes(run: Run) -> list[int]:
    return [4 * math.prod(weight.shape) for weight in run.first.weights.values() if not weight.tied_to]


def _batches(stream: Stream, steps: int) -> list[list[schema.Samples]]:
    loaders = ([b for share in shares for b in share.batches if b.step < steps] for shares in shares_by_loader(stream))
    return [batches for batches in loaders if batches]


def _pool_size(totals: list[int], sizes: list[list[list[int]]]) -> int:
    """Where the global batches differ, both are filled by repeating a smaller one, so each side keeps its shapes."""
    size = math.gcd(*totals)
    if not all(totals) or (totals[0] != totals[1] and size < max(2, *map(len, sizes))):
        raise Unproven(f"a step has {totals[0]} samples on the reference and {totals[1]} here; make the batches equal")
    return size


def _natural_order(groups: list[list[list[schema.Samples]]], pool: list[int]) -> list[int] | None:
    """With no loader, the ids of the candidate's rows where it already trains on the reference's."""
    if any(batch.source is not None for side in groups for rank in side for batch in rank):
        return None
    theirs, own = ([row for rank in side for batch in rank for row in contents(batch)] for side in groups)
    if len(theirs) != len(pool) or sorted(theirs) != sorted(own):
        return None
    ids: dict[Hashable, list[int]] = {}
    for row, number in zip(theirs, pool, strict=True):
        ids.setdefault(row, []).append(number)
    return [ids[row].pop(0) for row in own]


def _append(layout: Layout, order: list[int], sizes: list[list[int]]) -> None:
    remaining = iter(order)
    for batches, rank in zip(layout, sizes, strict=True):
        batches.extend(list(itertools.islice(remaining, size)) for size in rank)


def _recurring(batches: list[list[int]]) -> list[list[int]]:
    if len(batches) < 2:
        return batches
    first, second, *rest = batches
    again = first[: min(len(first), len(second)) // 2]
    return [first, second[: len(second) - len(again)] + again[::-1], *rest]


def _deals(run: Run, layouts: list[Layout]) -> list[list[Deal]]:
    deals = []
    for stream in run.streams if run.world > 1 else run.replicas:
        own = []
        for shares, layout in zip(shares_by_loader(stream), layouts, strict=False):
            batches = layout[run.place_of(stream)]
            source = shares[0].source
            read = [b for turn in zip(*layout, strict=False) for b in turn] if source and source.dispatched else batches
            own.append(Deal([s.source.id for s in shares if s.source], batches, list(itertools.chain(*read))))
        deals.append(own)
    return deals


def _noise(runs: Runs) -> list[NoisePlace]:
    assert runs.reference is not None
    places: dict[tuple[str, int, str], NoisePlace] = {}
    for run, other in ((runs.candidate, runs.reference), (runs.reference, runs.candidate)):
        for site in noise_sites(run.first).values():
            for file, line, _ in site.stream.place(site.first.site):
                twin = counterpart(site, other)
                place = NoisePlace(file, line, site.first.name, is_per_sample(site, twin, run.width))
                batch, other_batch = batch_sizes(site, twin or site)
                if twin is not None and batch != other_batch:
                    lengths = enumerate(zip(site.first.shape, twin.first.shape, strict=False))
                    place.axis = next((n for n, (own, theirs) in lengths if own * other_batch == theirs * batch), None)
                places.setdefault((file, line, place.name), place)
    return list(places.values())
