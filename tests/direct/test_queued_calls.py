"""Hangs under NCCL, whose calls return at once: no rank is then inside the call that it waits for."""

import pytest
from direct import built

from samerun._core.findings import Finding
from samerun._core.record import schema
from samerun._driver.records.run import Runs
from samerun._driver.rules import uneven_steps


def rank(number, steps, collectives=2, inside="", finished=False):
    stream = built.stream(rank=number, world=2, passes=[range(4 * steps)])
    stream.status.collectives, stream.status.batches = collectives, steps
    stream.status.inside, stream.status.site = inside, 7
    stream.end = stream.end if finished else None
    return stream


def findings(*ranks, hung=True):
    run = built.run(*ranks)
    run.hung = hung
    return [outcome for outcome in uneven_steps.check(Runs(run)) if isinstance(outcome, Finding)]


@pytest.mark.parametrize(
    "other",
    [{"finished": True}, {"inside": "barrier", "collectives": 3}, {"collectives": 3}, {"inside": schema.LEAVING}],
    ids=["finished", "in a barrier", "queued another call", "leaving"],
)
def test_a_rank_that_queued_a_step_alone_waits_for_it(other):
    (finding,) = findings(rank(0, 7), rank(1, 6, **other))
    assert "rank 1 runs fewer steps than rank 0" in finding.message


def test_a_collective_that_one_rank_queued_and_the_watchdog_ended():
    (finding,) = findings(rank(0, 6, collectives=3), rank(1, 6, finished=True), hung=False)
    assert "fewer collectives" in finding.message and finding.location.line == 7


def test_a_rank_that_is_stuck_or_killed_in_its_own_code_is_no_such_case():
    assert not findings(rank(0, 7), rank(1, 6))
    assert not findings(rank(0, 6, inside="barrier", collectives=3), rank(1, 6))
    assert not findings(rank(0, 7), rank(1, 6, inside="backward"), hung=False)
    assert not findings(rank(0, 6, inside=schema.LEAVING), rank(1, 6, finished=True))
