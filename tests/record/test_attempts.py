"""Which attempt is judged, where a folder holds several."""

import random

import pytest

from samerun._agent.recorder.writer import Writer
from samerun._core.errors import SamerunError
from samerun._core.record import schema
from samerun._driver import checking
from samerun._driver.records.reader import read_run
from samerun._driver.settings import Settings


def write(folder, name, at, steps, rank=0, world=1, *, loaded=None, end=None, **process):
    writer = Writer(folder, "process")
    writer.add(schema.Process(1, "node", at, name, "2", **{"launch": f"{name}-{rank}", **process}))
    if world > 1:
        writer.add(schema.Group(rank, world, "gloo", -1, at))
    weight = schema.Weight("w", [2], loaded or 0, 0.0, 1.0, "float32", loaded=loaded is not None)
    writer.add(schema.Model("m-0", "Net", "cpu", -1, [weight]))
    writer.add(schema.Optimizer(0, "SGD", -1, -1, [], ["m-0/w"], built_in=True))
    for index in range(steps):
        writer.add(schema.Step(index, 0, index, index, [0.1], 1, 1))
    if end:
        writer.add(schema.End(end, at + 1))
    writer.flush()
    writer.set_status(schema.Status(steps, steps, milliseconds=int(1000 * (at + 1))))
    writer.close()


def judged(folder):
    return [stream.process.command for stream in read_run(folder).streams]


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"end": "finished"}, {"steps": 3}, "second"),
        ({"loaded": 1}, {"steps": 3, "loaded": 1}, "second"),
        ({}, {"steps": 0}, "first"),
        ({}, {"steps": 3, "restart": 1}, "first"),
        ({}, {"steps": 9, "restart": 1}, "second"),
        ({}, {"steps": 9, "loaded": 2}, "first"),
    ],
    ids=["run again", "fine-tuned again", "nothing left", "less far", "further", "resumed"],
)
def test_the_newest_training_is_judged_from_its_beginning(tmp_path, world, first, second, expected):
    for rank in range(world):
        write(tmp_path, "first", 100, 5, rank, world, **first)
        write(tmp_path, "second", 200, rank=rank, world=world, **second)
    assert judged(tmp_path) == [expected] * world


@pytest.mark.parametrize(("end", "gaps"), [("finished", 0), (None, 1)])
def test_an_attempt_that_saved_and_left_is_not_taken_for_the_whole_run(tmp_path, end, gaps):
    write(tmp_path / "reference", "whole", 0, 10, end="finished")
    write(tmp_path / "candidate", "first", 100, 5, end="finished")
    write(tmp_path / "candidate", "second", 200, 5, loaded=2, end=end)
    result = checking.report([tmp_path / "reference", tmp_path / "candidate"], Settings())
    assert (result.findings, result.candidate.ending) == ((), "cut off")
    assert sum(check.name == "record" for check in result.checks) == gaps
    assert any("2 attempts" in notice for notice in result.notices)


def test_ranks_of_different_attempts_are_never_mixed(tmp_path):
    draw = random.Random(0)
    for case in range(60):
        folder = tmp_path / str(case)
        for attempt in range(draw.randint(2, 4)):
            world = draw.choice([3, 3, 4])
            # A node's file may be lost.
            ranks = [rank for rank in range(world) if rank == 0 or draw.random() < 0.8]
            for rank in ranks:
                write(folder / f"node-{rank}", str(attempt), 30 * attempt + draw.uniform(1, 3), 2, rank, world)
        assert judged(folder) == [str(attempt)] * len(ranks)


def test_clocks_that_are_far_apart_do_not_matter_to_a_whole_record(tmp_path):
    for attempt in range(3):
        for rank in range(2):
            write(tmp_path, str(attempt), 1 + 10 * attempt + 3600 * rank, 2, rank, 2)
    assert judged(tmp_path) == ["2", "2"]


def test_processes_that_ran_at_once_in_no_group_are_one_attempt(tmp_path):
    for task in range(3):
        write(tmp_path, "task", 100 + task / 10, 2, launch=str(task))
    assert judged(tmp_path) == ["task"] * 3


def test_a_check_does_not_pick_one_of_a_scripts_groups(tmp_path):
    for at in (100, 200):
        for rank in range(2):
            write(tmp_path, "fold", at, 2, rank, 2, is_checked=True)
    with pytest.raises(SamerunError, match="several runs"):
        read_run(tmp_path)
