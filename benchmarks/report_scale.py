"""`report` on 1,024 ranks against 100, the page for 64, and a record of 3 million steps against a tenth of it.

The records are one real rank's, copied with other samples and seeds.
"""

import dataclasses
import tempfile
import typing
from pathlib import Path

from common import ENV, plainly, samerun
from programs import program

from samerun._agent.recorder.writer import Writer
from samerun._core.jobs import Job, Recording, environment
from samerun._core.record import schema
from samerun._driver.records.reader import read_run
from samerun._driver.records.stream import Stream


def as_rank(event: schema.Event, rank: int, world: int) -> schema.Event:
    match event:
        case schema.Process() | schema.Group():
            return dataclasses.replace(event, rank=rank, world=world)
        case schema.Parallel():
            return dataclasses.replace(event, ranks=list(range(world)))
        case schema.Samples(indices=list(indices)):
            return dataclasses.replace(event, indices=[index * world + rank for index in indices])
        case schema.Draws():
            return dataclasses.replace(event, state=event.state ^ rank, seed=rank)
    return event


def multiply(stream: Stream, world: int, folder: Path, faulty: bool = False) -> None:
    events = [event for kind in typing.get_args(schema.Event) for event in stream.all(kind)]
    for rank in range(world):
        writer = Writer(folder, f"rank-{rank}")
        for event in events:
            writer.add(event if faulty and isinstance(event, schema.Draws) else as_rank(event, rank, world))
        writer.flush()
        writer.set_status(stream.status)
        writer.close()


def every_step(steps: int, folder: Path) -> None:
    """Far denser than the recorder writes."""
    writer = Writer(folder, "dense")
    writer.add(schema.Process(1, "node", 0.0, "train.py", "2"))
    writer.add(schema.Optimizer(0, "SGD", -1, -1, [], [], built_in=True))
    for index in range(steps):
        writer.add(schema.Step(index, 0, index, 8 * index, [0.1], 8, 1))
        if index % 50_000 == 0:
            writer.flush()
    writer.flush()
    writer.close()


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    source = program(loss="loss = F.cross_entropy(model(F.dropout(x, 0.1)), y)").replace("// world, 2", "// world, 10")
    (folder / "train.py").write_text(source)
    plainly(["train.py"], 2, folder, environment(Job(recording=Recording(str(folder / "real"))), ENV))
    costs = []
    for world in (100, 1024):
        multiply(read_run(folder / "real").first, world, folder / str(world))
        costs.append(samerun(["report", str(world)], folder))
        assert "\nunproven:" in costs[-1].output, costs[-1].output
    few, many = costs
    print(
        f"100 steps on each rank: {many.cpu_seconds:.1f} CPU s for 1,024 ranks, {few.cpu_seconds:.1f} for 100, "
        f"ratio {many.cpu_seconds / few.cpu_seconds:.1f}; {many.peak_megabytes:.0f} MB"
    )
    multiply(read_run(folder / "real").first, 64, folder / "64", faulty=True)
    assert "shared-noise]" in samerun(["report", "--html", "page.html", "64"], folder).output
    print(f"the page for 64 ranks that share their noise: {(folder / 'page.html').stat().st_size / 1e3:.0f} kB")
    for steps in (300_000, 3_000_000):
        every_step(steps, folder / str(steps))
        cost = samerun(["report", str(steps)], folder)
        assert "\nunproven:" in cost.output, cost.output
        print(f"{steps:,} steps in one file: {cost.cpu_seconds:.1f} CPU s, {cost.peak_megabytes:.0f} MB")
