"""What needs no second rank: schedules, bad input, and a store that stops answering."""

import gc
import math
import os
import signal
import subprocess
import sys
import weakref
from datetime import timedelta

import pytest
import torch
from torch import nn
from torch.distributed import HashStore, TCPStore
from torch.optim import lr_scheduler as lr

from samerun import guard
from samerun._core.errors import SamerunError
from samerun._tensors import fingerprints
from samerun.guard import peers
from samerun.guard.schedule import ScheduleCheck


def cosine(length, floor=0.0):
    return lambda at: min(at / 10, floor + (1 - floor) * (1 + math.cos(math.pi * min(at / length, 1))) / 2)


ENDING = {
    "one cycle": lambda optimizer, length: lr.OneCycleLR(optimizer, 0.1, total_steps=length),
    "cosine": lr.CosineAnnealingLR,
    "polynomial": lr.PolynomialLR,
    "linear": lambda optimizer, length: lr.LinearLR(optimizer, 1.0, 0.0, length),
    "lambda": lambda optimizer, length: lr.LambdaLR(optimizer, cosine(length)),
    "floor": lambda optimizer, length: lr.LambdaLR(optimizer, cosine(length, 0.1)),
    "unclamped": lambda optimizer, length: lr.LambdaLR(optimizer, lambda at: 1 - at / length),
    "sequence": lambda optimizer, length: lr.SequentialLR(
        optimizer, [lr.LinearLR(optimizer, total_iters=20), lr.CosineAnnealingLR(optimizer, length - 20)], [20]
    ),
}
ENDLESS = {
    "constant": lambda optimizer: lr.LambdaLR(optimizer, lambda at: min(1, at / 100)),
    "inverse root": lambda optimizer: lr.LambdaLR(optimizer, lambda at: (1 + at) ** -0.5),
    "exponential": lambda optimizer: lr.LambdaLR(optimizer, lambda at: 0.05**at),
    "steps": lambda optimizer: lr.LambdaLR(optimizer, lambda at: 0.1 ** (at // 100)),
    "cycles": lambda optimizer: lr.LambdaLR(optimizer, lambda at: 1 - at % 100 / 100),
    "warm-up": lambda optimizer: lr.LinearLR(optimizer, total_iters=100),
    "restarts": lambda optimizer: lr.CosineAnnealingWarmRestarts(optimizer, 100),
}


def judged(make, moves=lambda step: 1, processes=4):
    """What is said of a run of 400 steps."""
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    scheduler = make(optimizer)
    check = ScheduleCheck(scheduler, 400, processes)
    for step in range(1, 50):
        optimizer.step()
        if fault := check.after_step(step):
            return fault.message
        for _ in range(moves(step)):
            scheduler.step()
    return ""


@pytest.mark.parametrize("name", ENDING)
def test_a_schedule_made_for_another_process_count_is_found(name):
    def lasting(length):
        return lambda optimizer: ENDING[name](optimizer, length)

    assert "never finishes decaying; the factor between them is the number of processes" in judged(lasting(1600))
    assert "ends early" in judged(lasting(100))
    assert "ends early" in judged(lasting(400), moves=lambda step: 4)
    assert "the scheduler's pace" in judged(lasting(400), moves=lambda step: step % 10 == 0)
    assert not judged(lasting(400))
    # Accelerate's pace with a length to match, a step per epoch, steps skipped by loss scaling, a run cut short.
    assert not judged(lasting(1600), moves=lambda step: 4)
    assert not judged(lasting(40), moves=lambda step: step % 10 == 0)
    assert not judged(lasting(400), moves=lambda step: 4 if step < 3 else 1)
    assert not judged(lasting(10_000))


@pytest.mark.parametrize("name", ENDLESS)
def test_a_schedule_without_an_end_fits_any_run(name):
    assert not judged(ENDLESS[name])


def test_an_early_floor_may_be_meant_but_an_early_zero_is_not():
    assert not judged(lambda optimizer: ENDING["floor"](optimizer, 150))
    assert "ends early" in judged(lambda optimizer: ENDING["lambda"](optimizer, 150))


@pytest.mark.parametrize("on_fault", ["warn", "raise"])
def test_one_process_checks_its_schedule(on_fault):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = lr.PolynomialLR(optimizer, 20)
    expect = pytest.warns(guard.GuardWarning) if on_fault == "warn" else pytest.raises(SamerunError)
    with expect, guard.watch(model, optimizer, scheduler, total_steps=100, on_fault=on_fault) as watching:
        for _ in range(6):
            optimizer.step()
            scheduler.step()
    assert [fault.code for fault in watching.faults] == ["schedule-horizon"]


def test_a_guard_that_is_kept_keeps_no_model():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    watching = guard.watch(model, optimizer, lr.PolynomialLR(optimizer, 100), total_steps=100)
    optimizer.step()
    gone = [weakref.ref(model), weakref.ref(optimizer)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in gone] == [None, None]
    watching.close()
    assert watching.unchecked == []


def test_after_a_restart_ranks_hear_each_other_and_not_the_attempt_before():
    store = HashStore()

    def attempt():
        boards = [peers.Board(store, "test", rank, 2) for rank in range(2)]
        for notes in boards:
            notes.exchange()
        return boards

    _, old = attempt()
    old.post_summary(1, "old")
    old.post_fault("replica-drift", "old")
    old.exchange()
    first, second = attempt()
    first.exchange([1])
    assert (first.summaries, first.faults) == ({}, {})
    second.post_summary(1, "new")
    second.post_fault("replica-drift", "new")
    second.exchange()
    first.exchange([1])
    assert (first.summaries, first.faults, first.error) == ({1: "new"}, {"replica-drift": "new"}, None)


def test_processes_that_formed_no_group_are_told(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    model = nn.Linear(1, 1)
    with pytest.warns(guard.GuardWarning, match="in no process group"):
        guard.watch(model, torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_fault": "stop"}, "'warn' or 'raise'"),
        ({"ignore": "shared-noise"}, "list of codes"),
        ({"ignore": ["noise"]}, "list of codes"),
        ({"scheduler": object()}, "needs total_steps"),
        ({"total_steps": 0}, "positive"),
        ({"optimizer": "adam"}, "not str"),
    ],
)
def test_bad_input_is_named(options, message):
    model = nn.Linear(1, 1)
    with pytest.raises(SamerunError, match=message):
        guard.watch(model, **{"optimizer": torch.optim.SGD(model.parameters(), 0.1), **options})


def test_rows_of_any_type_are_told_apart():
    for dtype in (torch.bfloat16, torch.int64, torch.bool):
        for column in (torch.tensor([0, 1, 0]), torch.tensor([[0, 1, 0]]).T, torch.tensor([[0, 1, 0]] * 2).T):
            size, rows = fingerprints.of_rows({"x": [column.to(dtype)], "name": "a", "count": torch.tensor(3)})
            assert size == 3
            assert rows[0] == rows[2] != rows[1]


HOST = """
import sys, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 0, is_master=True)
print(store.port, flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_a_frozen_or_dead_store_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(peers, "PATIENCE", 0.05)
    with subprocess.Popen([sys.executable, "-c", HOST], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        try:
            store = TCPStore("127.0.0.1", int(host.stdout.readline()), timeout=timedelta(seconds=600))
            notes = peers.Board(store, "test", 0, 2)
            host.send_signal(signal.SIGSTOP)
            os.waitpid(host.pid, os.WUNTRACED)
            for step in range(200):
                notes.post_summary(step, {})
                notes.exchange([step])
            assert notes._thread.is_alive()
        finally:
            host.kill()
    notes._thread.join()
    assert notes.error is not None
