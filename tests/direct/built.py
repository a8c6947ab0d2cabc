"""Records and replay reports, built by hand: what a process would have written, with no process."""

import zlib
from pathlib import Path

from samerun._core.record import schema
from samerun._core.record.layout import pack
from samerun._core.replay import Deal, Difference, Instructions, Report, StepReport
from samerun._driver.compare import tolerance
from samerun._driver.compare.trial import Trial
from samerun._driver.pairing.paired_steps import Reach
from samerun._driver.pairing.plan import Plan
from samerun._driver.records.run import Run
from samerun._driver.records.stream import Stream

TENSORS = ["net/weight", "net/bias"]
STEPS = 6


def digest(sample):
    return zlib.crc32(repr(sample).encode())


def stream(*events, rank=0, world=1, passes=(), batch=4, length=None, indexed=True, ends=True, **source):
    """A rank that trains on the samples of each pass, one batch in a step. A site's number is its line."""
    written = [
        schema.Process(100 + rank, "node", 0.0, "train.py", "2.13", rank, world, is_checked=True),
        *(schema.Site(line, [("train.py", line, "main", None, None)]) for line in range(1, 10)),
        schema.Group(rank, world, "gloo", 1),
        schema.Optimizer(0, "SGD", 2, 3, [], TENSORS, True),
    ]
    steps = samples = 0
    for number, order in enumerate(passes):
        batches = [list(order[start : start + batch]) for start in range(0, len(order), batch)]
        size = length or len(order) * world
        written.append(schema.Pass(number, steps, 4, 5, not indexed, size, size, len(batches), dataset=1, **source))
        for rows in batches:
            fields = [pack(list(map(digest, rows)))]
            written.append(schema.Samples(number, steps, len(rows), steps, True, rows if indexed else None, fields))
            samples += len(rows)
            written.append(schema.Step(steps, 0, steps + 1, samples, [0.1], len(rows), 1))
            steps += 1
        written.append(schema.PassEnd(number, len(order)))
    written += [*events, schema.End("finished" if ends else "stopped", 1.0)]
    return Stream(Path(f"{rank}.samerun"), written, schema.Status(steps, steps, samples))


def run(*streams):
    return Run(list(streams), Path("record"))


def sharing(*orders, **options):
    """A run of one pass, with an order for each rank."""
    return run(*(stream(rank=rank, world=len(orders), passes=[order], **options) for rank, order in enumerate(orders)))


def gradient(name=TENSORS[0], times=1.0, off=0.0):
    """A multiple of a reference of norm 1, plus an error at right angles to it."""
    return Difference(name, ((times - 1) ** 2 + off**2) ** 0.5, 1.0, (times**2 + off**2) ** 0.5, times)


def report(steps=STEPS, facts=None, since=0, settings=None, gradients=None, optimizer="SGD", updates=(), **fields):
    """A side's replay. `facts` and `settings` hold from the turn `since` on, and `gradients` is by turn."""

    def step(turn):
        has_begun = turn >= since
        return StepReport(
            turn,
            optimizer,
            ids=list(range(4 * turn + 1, 4 * turn + 5)),
            facts=int(has_begun),
            settings=[{"lr": 0.1, "momentum": 0.9, **((settings or {}) if has_begun else {})}],
            gradients=(gradients or {}).get(turn) or [gradient(name) for name in TENSORS],
            updates=list(updates),
        )

    defaults = {"ending": "finished", "turns": steps, "tables": [{}, facts or {}], "groupings": [[TENSORS]]}
    return Report(steps=list(map(step, range(steps))), **{**defaults, **fields})


def trial(lead=None, *ranks, nudged=None, runs=None, reach=None, **planned):
    lead, ranks, nudged = lead or report(), list(ranks) or [report()], nudged or report()
    runs = runs or [sharing(range(4 * side.turns)) for side in (lead, ranks[0])]
    reach = reach or Reach([(0, 1000)], ([], []))
    deals = [[Deal(["loop"], [], [], 0, 1, 4)]]
    plan = Plan(*runs, reach, 3, deals=[deals, deals], **planned)
    told = Instructions(False, "", "", reach.ranges, [], [], [], deals, [], [])
    return Trial(plan, told, [lead], ranks, tolerance.compare([lead], nudged, ranks, plan.still), [nudged])


def status(outcome):
    return outcome.row("step").status


def only_gap(outcome):
    """Its topic, the candidate's value, the reference's, and the step."""
    (gap,) = outcome.gaps
    return gap.topic, gap.own, gap.theirs, gap.step
