"""Which steps of the two sides belong together, and which of them are replayed: all of them where that is cheap."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from samerun._core.record import schema
from samerun._driver.evidence.epochs import shares_by_loader
from samerun._driver.evidence.rates import first_rate_gap
from samerun._driver.evidence.schedules import courses, pairs
from samerun._driver.pairing.room import Room
from samerun._driver.records.run import Run, Runs

# What the unbroken stretch at the start may cost.
_MOST_TENSORS = 60_000
_MOST_SECONDS = 30
_MOST_TURNS = 4096
_MOST_TURNS_OF_A_LONG_RUN = 128
_MOST_LATER_STRETCHES = 32
# What changes more often than this is on a schedule, and is only replayed where it first and last does.
_FEW_CHANGES = 8
# A skim that took longer is only repeated as far as something is known to change.
_QUICK_SKIM_SECONDS = 90


@dataclass
class Reach:
    ranges: list[tuple[int, int]]
    # The reference's and the candidate's steps that the other side does not have.
    unpaired: tuple[list[int], list[int]]
    # The turns at which a step's signature changes, with what changes.
    changes: dict[int, str] = field(default_factory=dict)
    # Why the rest of the run cannot be set side by side.
    cut_short: str = ""

    @property
    def resumed(self) -> list[int]:
        after_a_step = (turn_of(step, side) for side in self.unpaired for step in side)
        return sorted({*after_a_step, *(start for start, _ in self.ranges[1:])})


def turn_of(step: int, unpaired: list[int]) -> int:
    return step - bisect.bisect_left(unpaired, step)


def step_of(turn: int, unpaired: list[int]) -> int:
    for step in unpaired:
        turn += step <= turn
    return turn


def fewest_turns(reference: Run, each: int) -> int:
    """Enough for every optimizer to take `each` steps, where they take turns."""
    return min(max(course.steps[:each][-1].index + 1 for course in courses(reference)), 8 * each)


def real_steps(run: Run) -> int:
    return min(stream.skim.step if stream.skim else stream.status.steps for stream in run.replicas)


def have_ended(*runs: Run) -> bool:
    return all(run.finished or run.skimmed_to_end for run in runs)


def stream_workers(*runs: Run) -> int:
    """Each worker of a stream may end a pass with a short batch of its own."""
    return max((source.workers for run in runs for source in run.first.passes.values() if source.iterable), default=0)


def stretches(turns: Iterable[int]) -> Iterator[list[int]]:
    """Of turns that follow one another."""
    for _, stretch in itertools.groupby(enumerate(sorted(turns)), lambda pair: pair[1] - pair[0]):
        yield [turn for _, turn in stretch]


def _pass_starts(run: Run) -> list[int]:
    loaders = shares_by_loader(run.first)
    return [share.source.step for share in loaders[0] if share.source] if loaders else []


def paired(reference: Run, candidate: Run) -> Reach:
    """A pass may end in a batch that only one side has. Where they differ by more, only the first is comparable."""
    sides = reference, candidate
    totals = [run.first.status.steps for run in sides]
    reach = Reach([], ([], []))
    ended = have_ended(*sides)
    if ended and totals[0] == totals[1]:
        return reach
    bounds = [[*_pass_starts(run), total] for run, total in zip(sides, totals, strict=True)]
    allowed = len(reference.first.optimizers) * max(stream_workers(*sides), 1)
    for passes in zip(*map(itertools.pairwise, bounds), strict=False):
        lengths = [end - start for start, end in passes]
        longer, extra = lengths.index(max(lengths)), abs(lengths[0] - lengths[1])
        is_last = any(end == total for (_, end), total in zip(passes, totals, strict=True))
        if extra <= allowed and (not is_last or (ended and len(bounds[0]) == len(bounds[1]) > 1)):
            reach.unpaired[longer].extend(range(passes[longer][1] - extra, passes[longer][1]))
        elif not is_last:
            reach.ranges = [(0, turn_of(passes[0][0], reach.unpaired[0]) + min(lengths))]
            reach.cut_short = f"a pass has {lengths[1]:,} steps here and {lengths[0]:,} on the reference"
            break
    return reach


def _cheap_turns(reference: Run, candidate: Run, room: Room) -> int:
    stream = reference.first
    seconds = max(_seconds_of_a_step(run) for run in (reference, candidate))
    limits = room.cheap_turns, _MOST_TENSORS // max(len(stream.weights), 1), _MOST_SECONDS / max(seconds, 1e-6)
    return int(min(*limits, _MOST_TURNS_OF_A_LONG_RUN if reference.skimmed or candidate.skimmed else _MOST_TURNS))


def _seconds_of_a_step(run: Run) -> float:
    """Only of a long run. A short one's time is mostly its start, and it is cheap in any case."""
    stream = run.first
    if stream.skim:
        return stream.skim.trained_seconds / max(stream.skim.step, 1)
    seconds = (stream.end.time - stream.process.started) if stream.end else 0.0
    return seconds / max(stream.status.steps, 1) if seconds > 3 * _MOST_SECONDS else 0.0


def changes_since(sides: tuple[Run, Run], reach: Reach, since: int) -> dict[int, str]:
    found: dict[int, str] = {}
    for run, unpaired in zip(sides, reach.unpaired, strict=True):
        by_what: dict[str, set[int]] = collections.defaultdict(set)
        for stream in run.replicas[:2]:
            by_what["loss"].update(event.step for event in stream.all(schema.NewGraph))
            for change in stream.all(schema.Change):
                by_what[change.what].add(change.step)
        for what, steps in by_what.items():
            later = sorted(turn for step in steps if (turn := turn_of(step, unpaired)) >= since)
            found.update(dict.fromkeys(later if len(steps) <= _FEW_CHANGES else later[:1] + later[-1:], what))
    for gap in filter(None, map(first_rate_gap, pairs(Runs(sides[1], sides[0])))):
        if (turn := turn_of(gap.step, reach.unpaired[1])) >= since:
            found[turn] = "learning rate"
    return dict(sorted(found.items()))


def _landmarks(reference: Run, unpaired: list[int]) -> Iterator[int]:
    """The turns that follow the first evaluation, and the first pass's last batch."""
    stream = reference.first
    evaluations = (batch.step for batch in stream.all(schema.Samples) if not batch.training and batch.step)
    yield from (
        turn_of(step, unpaired) for step in (min(evaluations, default=0), *_pass_starts(reference)[1:2]) if step
    )


def _skim_seconds(run: Run) -> float:
    stream = run.first
    return stream.end.time - stream.skim.began if stream.skim and stream.end else 0.0


def reach_of(reference: Run, candidate: Run, fewest: int, room: Room) -> Reach:
    sides = reference, candidate
    reach = paired(*sides)
    seen = [turn_of(run.first.status.steps, side) for run, side in zip(sides, reach.unpaired, strict=True)]
    ended = have_ended(*sides)
    dense = max(fewest, _cheap_turns(*sides, room))
    if reach.cut_short:
        reach.ranges = [(0, min(dense, max(reach.ranges[0][1], fewest), *map(real_steps, sides)))]
        return reach
    if all(run.finished for run in sides) and dense > min(seen):
        # With other noise, a run that stops when it has learnt enough may be longer than it was.
        reach.ranges = [(0, min(dense + 1, 2 * max(seen) + 16))]
        return reach
    dense = min(dense, *map(real_steps, sides))
    reach.changes = changes_since(sides, reach, dense)
    wanted = [(turn - 1, turn + 1) for turn in _landmarks(reference, reach.unpaired[0])]
    if ended and max(map(_skim_seconds, sides)) <= _QUICK_SKIM_SECONDS:
        wanted.append((min(seen) - 1, min(seen) + 2 + len(reference.first.optimizers)))
    wanted += [(turn, turn + 1 + len(reference.first.optimizers)) for turn in reach.changes]
    turns = set(range(dense))
    for start, stop in wanted[:_MOST_LATER_STRETCHES]:
        more = turns.union(range(start, stop if ended else min(stop, *seen)))
        if start < min(seen) and room.needed(len(more)) <= room.free / 2:
            turns = more
    reach.ranges += [(stretch[0], stretch[-1] + 1) for stretch in stretches(turns)]
    return reach
