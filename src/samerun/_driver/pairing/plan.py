"""Works out from the records which samples each rank gets in each step."""

import collections
import dataclasses
import itertools
import json
import math
import random
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from samerun._core.record import schema
from samerun._core.replay import Deal, Instructions, nested
from samerun._driver.evidence.axes import columns
from samerun._driver.evidence.draw_sites import noise_sites
from samerun._driver.evidence.epochs import Share, contents, shares_by_loader
from samerun._driver.pairing.paired_steps import Reach, fewest_turns, reach_of, real_steps, step_of, turn_of
from samerun._driver.pairing.room import Room
from samerun._driver.pairing.stages import Stages, stages_of
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream

# "redealt" gives the candidate's ranks and micro-batches other samples of each step. "uniform" gives every micro-batch
# on both sides the same few, so that whatever couples the samples of one does so alike.
Dealing = Literal["plain", "redealt", "uniform"]
# Ids by replica, pass and batch.
Table = list[list[list[list[int]]]]


class Unproven(Exception):
    """The replay cannot conclude. The message says why, and what the user can do."""


class _Slot(NamedTuple):
    replica: int
    share: int
    batch: schema.Samples
    size: int


@dataclass
class Plan:
    reference: Run
    candidate: Run
    reach: Reach
    fewest: int
    dealing: Dealing = "plain"
    # The script combines each sample with another of its batch, as mixup does, and both sides get the same pairs.
    paired: bool = False
    # The reference is a pin, or is run for one, so what it is dealt must not depend on the candidate.
    is_pinned: bool = False
    # By side, then by rank.
    deals: list[list[list[Deal]]] = dataclasses.field(default_factory=list)
    # Turns whose sides have other numbers of samples, with the candidate's over the reference's.
    still: dict[int, float] = dataclasses.field(default_factory=dict)
    # Of those, each side's number of samples.
    uneven: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    repetition: float = 1.0
    axis: int = 0
    substitute: bool = False
    # Each rank and micro-batch of the candidate has one of the reference's, of its size.
    same_layout: bool = True
    is_split: tuple[bool, bool] = (False, False)

    @cached_property
    def draws_its_rows(self) -> bool:
        """With no loader: a draw for each sample chooses it, so keying that draw deals the samples."""
        sites = noise_sites(self.reference.first).values()
        return any(
            s.first.kind == "choice" and s.first.with_gradients and s.first.shape[:1] == [s.batch] for s in sites
        )

    def instructions(self, side: int) -> Instructions:
        stages = stages_of(self.reference, self.candidate) if side else Stages([], {})
        assert isinstance(stages, Stages)
        run = self.candidate if side else self.reference
        return Instructions(
            lead=False,
            store="",
            output="",
            ranges=self.reach.ranges,
            unpaired=self.reach.unpaired[side],
            resumed=self.reach.resumed,
            still=[] if self.is_pinned else list(self.still),
            deals=self.deals[side],
            early_draws=_early_draws(run.first),
            seeds=_seeds(run.first, self.reference.first),
            axis=self.axis,
            substitute=self.substitute,
            paired=self.paired,
            pipelines=stages.pipelines,
            aliases=stages.aliases,
            widens=any(map(_has_narrow_weights, (self.reference, self.candidate))),
        )

    @property
    def turns(self) -> int:
        return sum(min(stop, self.reference.first.status.steps) - start for start, stop in self.reach.ranges)

    def dealt(self, dealing: Dealing) -> "Plan":
        return _deal(
            Plan(self.reference, self.candidate, self.reach, self.fewest, dealing, self.paired, self.is_pinned)
        )

    def in_pairs(self) -> "Plan | None":
        """None unless a sample's neighbours are as good as any others. In ordered data they depend on the setup."""
        if self.paired or not all(map(_shuffles, (self.reference.first, self.candidate.first))):
            return None
        return _deal(Plan(self.reference, self.candidate, self.reach, self.fewest, self.dealing, paired=True))


def _has_narrow_weights(run: Run) -> bool:
    return run.device != "xla" and any(weight.dtype in ("float16", "bfloat16") for weight in run.first.weights.values())


def _shuffles(stream: Stream) -> bool:
    draws = any(draw.kind in ("choice", "permutation") for draw in stream.all(schema.Draws))
    return all(
        draws if first.source is None else first.source.shuffles or (first.source.iterable and first.augmented)
        for first, *_ in _loaders(stream)
    )


def make_plan(reference: Run, candidate: Run, each: int, room: Room) -> Plan:
    """At least `each` steps of each optimizer are replayed."""
    sides = (reference, candidate)
    fewest = min(fewest_turns(reference, each), *map(real_steps, sides))
    require_paired_steps(reference, candidate, fewest)
    first = _deal(Plan(reference, candidate, Reach([(0, fewest)], ([], [])), fewest))
    if first.repetition != 1:
        first.reach.cut_short = "the global batches differ"
        return first
    return _deal(Plan(reference, candidate, reach_of(reference, candidate, fewest, room), fewest))


def require_paired_steps(reference: Run, candidate: Run, fewest: int) -> None:
    if isinstance(obstacle := stages_of(reference, candidate), str):
        raise Unproven(obstacle)
    orders = [[step.optimizer for step in run.first.steps[:fewest]] for run in (reference, candidate)]
    if not fewest or orders[0] != orders[1]:
        raise Unproven("the sides do not step their optimizers in the same order")


def _deal(plan: Plan) -> Plan:
    sides = (plan.reference, plan.candidate)
    loaders = [[_loaders(stream, plan.reach.ranges[-1][1]) for stream in run.replicas] for run in sides]
    counts = {len(rank) for side in loaders for rank in side}
    if counts == {0}:
        raise Unproven("no samples were seen going into a module; pass the batch to the model as tensors")
    if len(counts) > 1:
        raise Unproven("the sides do not train from the same number of loaders, so their samples cannot be paired")
    plan.axis = int(columns(plan.reference.first, plan.candidate.first) is not None)
    ids = itertools.count(1)
    by_loader = [[[rank[number] for rank in side] for side in loaders] for number in range(counts.pop())]
    tables = [_tables(plan, loader, shares, ids) for loader, shares in enumerate(by_loader)]
    plan.substitute |= not all(map(_can_be_indexed, by_loader))
    plan.deals = [
        [
            [_deal_of(run, stream, shares, own[side], plan.axis) for shares, own in zip(_loaders(stream), tables)]  # noqa: B905
            for stream in (run.streams if run.world > 1 else run.replicas)
        ]
        for side, run in enumerate(sides)
    ]
    parts = [[part for shares in side[0] for part in shares[0].batches[0].parts] for side in loaders]
    block = math.gcd(*(rank[0].size for ranks in plan.deals for rank in ranks), *parts[0], *parts[1])
    for side, ranks in enumerate(plan.deals):
        for deal in (deal for rank in ranks for deal in rank):
            deal.interleaved = plan.dealing == "redealt" and side == 1
            deal.pool, deal.block = block * (plan.dealing == "uniform"), block * plan.paired
    theirs, own = (run.width > 1 or any(s.micro_batches > 1 for s in run.first.steps[: plan.fewest]) for run in sides)
    plan.is_split = theirs or bool(parts[0]), own or bool(parts[1])
    return plan


def _loaders(stream: Stream, until: float = math.inf) -> list[list[Share]]:
    return [shares for shares in shares_by_loader(stream) if shares[0].batches[0].step < until]


def _can_be_indexed(sides: list[list[list[Share]]]) -> bool:
    """With no loader, that is decided by the rows themselves."""
    firsts = [rank[0] for side in sides for rank in side]
    if firsts[0].source is None:
        return True
    is_plain = all(
        s.source and not s.source.dispatched and s.batches[0].indices and not s.batches[0].shape for s in firsts
    )
    return is_plain and len({share.source and share.source.length for share in firsts}) == 1


def _slots(ranks: list[list[Share]], unpaired: list[int], axis: int) -> dict[int, list[_Slot]]:
    """By turn. A step that has none is under a negative number."""
    found = collections.defaultdict(list)
    for replica, shares in enumerate(ranks):
        for number, share in enumerate(shares):
            for batch in share.batches:
                turn = -1 - batch.step if batch.step in unpaired else turn_of(batch.step, unpaired)
                found[turn].append(_Slot(replica, number, batch, batch.shape[axis] if axis else batch.size))
    return found


def _tables(plan: Plan, loader: int, sides: list[list[list[Share]]], ids: Iterator[int]) -> list[Table]:
    slots = [_slots(ranks, unpaired, plan.axis) for ranks, unpaired in zip(sides, plan.reach.unpaired, strict=True)]
    runs = plan.reference, plan.candidate
    # A run that was stopped or skimmed may have recorded only a part of its last step.
    recorded = min(turn_of(real_steps(run), own) for run, own in zip(runs, plan.reach.unpaired, strict=True))
    last = min(recorded, plan.reach.ranges[-1][1], *(max(side, default=0) + 1 for side in slots))
    last = min(last, plan.reach.ranges[0][1]) if plan.is_pinned else last
    given: dict[int, list[int]] = {}
    for turn in range(last):
        groups = [side.get(turn, []) for side in slots]
        fresh = itertools.count((loader << 32) + (turn + 1 << 18)) if plan.is_pinned else ids
        for group, order in zip(groups, _orders(plan, turn, groups, fresh), strict=True):
            remaining = iter(order)
            given.update({id(slot.batch): list(itertools.islice(remaining, slot.size)) for slot in group})
    for side, unpaired in zip(slots, plan.reach.unpaired, strict=True):
        for step in (step for step in unpaired if step < step_of(last, unpaired)):
            given.update({id(slot.batch): list(itertools.islice(ids, slot.size)) for slot in side[-1 - step]})

    def rows(share: Share) -> list[list[int]]:
        return [given[id(batch)] for batch in itertools.takewhile(lambda batch: id(batch) in given, share.batches)]

    return [[[rows(share) for share in shares] for shares in ranks] for ranks in sides]


def _orders(plan: Plan, turn: int, groups: list[list[_Slot]], ids: Iterator[int]) -> list[list[int]]:
    """The ids of a turn's samples on each side, in the order of its ranks and micro-batches."""
    sizes = [[slot.size for slot in group] for group in groups]
    totals, dealing = list(map(sum, sizes)), plan.dealing
    if not all(totals):
        if any(totals) and turn < plan.fewest:
            raise Unproven(f"a step has {totals[0]} samples on the reference and {totals[1]} here; make them equal")
        return [list(itertools.islice(ids, total)) for total in totals]
    parts = [[part for slot in group for part in slot.batch.parts or [slot.size]] for group in groups]
    plan.same_layout &= (sizes[0], parts[0]) == (sizes[1], parts[1]) or (totals[0] != totals[1] and turn > 0)
    if totals[0] == totals[1] and dealing != "uniform" and plan.paired:
        pool, block = list(itertools.islice(ids, totals[0])), math.gcd(*parts[0], *parts[1])
        plan.substitute |= groups[0][0].batch.source is None
        bounds = [itertools.pairwise([0, *itertools.accumulate(side)]) for side in sizes]
        return [[sample for start, stop in side for sample in nested(pool[start:stop], block)] for side in bounds]
    dealing = "uniform" if plan.paired else dealing
    if totals[0] == totals[1] and dealing != "uniform":
        pool = list(itertools.islice(ids, totals[0]))
        own = _natural_order(groups, pool)
        is_natural = own is not None and not plan.axis and dealing == "plain"
        plan.substitute |= groups[0][0].batch.source is None and not (is_natural or plan.draws_its_rows)
        return [pool, random.Random(turn).sample(pool, len(pool)) if dealing == "redealt" else own or pool]
    if plan.is_pinned and totals[0] != totals[1]:
        if not turn:
            raise Unproven(f"a step has {totals[0]} samples in the pin and {totals[1]} here; make them equal")
        plan.still[turn], plan.uneven[turn] = totals[1] / totals[0], (totals[0], totals[1])
        pool = list(itertools.islice(ids, totals[0]))
        return [pool, list(itertools.islice(itertools.cycle(pool), totals[1]))]
    # Each side keeps its shapes, and fills them by repeating a smaller batch.
    size = math.gcd(*(parts[0] + parts[1] if dealing == "uniform" else totals))
    if totals[0] != totals[1] and (turn == 0 or plan.repetition != 1):
        if size < max(2, *(group[-1].replica + 1 for group in groups)) and dealing != "uniform":
            raise Unproven(f"a step has {totals[0]} samples on the reference and {totals[1]} here; make them equal")
        plan.repetition = max(plan.repetition, totals[1] / totals[0], key=lambda ratio: abs(math.log(ratio)))
    elif totals[0] != totals[1] or (size == 1 < max(sizes[0] + sizes[1])):
        plan.still[turn] = totals[1] / totals[0]
        if totals[0] != totals[1]:
            plan.uneven[turn] = totals[0], totals[1]
    pool = [-number for number in itertools.islice(ids, size)]
    plan.substitute |= groups[0][0].batch.source is None and not plan.draws_its_rows
    if dealing == "uniform":
        return [pool * (total // size) for total in totals]
    orders = [[pool[slot * size // total] for slot in range(total)] for total in totals]
    return [orders[0], random.Random(turn).sample(orders[1], totals[1])] if dealing == "redealt" else orders


def _natural_order(groups: list[list[_Slot]], pool: list[int]) -> list[int] | None:
    """With no loader, the ids of the candidate's rows where it already trains on the reference's."""
    if any(slot.batch.source is not None for group in groups for slot in group):
        return None
    theirs, own = ([row for slot in group for row in contents(slot.batch)] for group in groups)
    if len(theirs) != len(pool) or sorted(theirs) != sorted(own):
        return None
    ids: dict[Hashable, list[int]] = {}
    for row, number in zip(theirs, pool, strict=True):
        ids.setdefault(row, []).append(number)
    return [ids[row].pop(0) for row in own]


def _deal_of(run: Run, stream: Stream, shares: list[Share], table: Table, axis: int) -> Deal:
    def loop(source: schema.Pass) -> str:
        return json.dumps([stream.place(source.loader_site, 4), stream.place(source.site, 4)])

    sources = [share.source for share in shares if share.source]
    loops, trained = sorted(set(map(loop, sources))), {source.id for source in sources}
    # The last pass may have begun just before the observation ended.
    last = max(trained, default=0) if not run.finished else math.inf
    untrained = [s.id for s in stream.passes.values() if s.id not in trained and s.id < last and loop(s) in loops]
    first, place = shares[0].batches[0], run.place_of(stream)
    dispatched = bool(sources and sources[0].dispatched)
    size = first.shape[axis] if axis else first.size
    augmented = any(share.augmented for share in shares)
    own = table if dispatched else [table[place]]
    deal = Deal(loops, untrained, own, place, len(table), size, dispatched, augmented)
    deal.each_step = sum(batch.step == first.step for batch in shares[0].batches)
    return deal


def _early_draws(stream: Stream) -> list[str]:
    """A helper that draws each step's batch may have made a whole validation set before."""
    recurring = [site.first for site in noise_sites(stream).values() if site.first.kind != "dropout"]
    stacks = {stream.place(draw.site, 4) for draw in recurring}
    kinds = {(stream.place(draw.site), draw.name, *draw.shape) for draw in recurring}
    return [
        json.dumps(stack)
        for draw in stream.all(schema.Draws)
        if not draw.window
        and ((stack := stream.place(draw.site, 4)) in stacks or (stack[:1], draw.name, *draw.shape) in kinds)
    ]


def _seeds(own: Stream, theirs: Stream) -> list[tuple[int, int]]:
    def used(stream: Stream) -> list[int]:
        return list(dict.fromkeys(d.seed for d in stream.all(schema.Draws) if not d.window and d.seed is not None))

    return (
        []
        if own is theirs
        else [pair for pair in zip(used(own), used(theirs), strict=False) if pair[0] not in used(theirs)]
    )
