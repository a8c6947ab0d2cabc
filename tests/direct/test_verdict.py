"""The coverage table, and the verdict that comes from it."""

import pytest
from direct.built import trial

from samerun._core.findings import PARTS, Check, Coverage, Finding, Result, Side
from samerun._driver.checking.coverage import coverage
from samerun._driver.records.replayed import Replay

SIDE = Side("train.py", 1, 6, 24, "cpu", "finished")


def replayed(*rows, parts=PARTS):
    table = {part: Coverage(part, "equal", "all of it") for part in parts} | {row.part: row for row in rows}
    return Replay("equal", steps=trial().steps, parts=table)


def judged(replay, findings=(), checks=(), unhooked=None):
    return Result(
        tuple(findings), tuple(checks), SIDE, SIDE, coverage=coverage(replay, findings, checks, unhooked or {})
    )


def unverified(result):
    return [row.part for row in result.coverage if row.status == "unverified"]


def test_all_parts_compared_is_same():
    result = judged(replayed(Coverage("state", "absent", reason="none")))
    assert (result.verdict, result.is_exhaustive) == ("same", True)


def test_silent_rules_prove_nothing():
    result = judged(None, checks=[Check("shared-noise", "passed")])
    assert (result.verdict, unverified(result)) == ("unproven", list(PARTS))


@pytest.mark.parametrize("part", [part for part in PARTS if part != "step"])
def test_a_part_that_the_replay_says_nothing_of_is_unverified(part):
    result = judged(replayed(parts=set(PARTS) - {part}))
    assert (result.verdict, unverified(result)) == ("unproven", [part])


@pytest.mark.parametrize("part", PARTS)
def test_a_missing_hook_takes_back_its_part(part):
    result = judged(replayed(), unhooked={part: "a hook is missing"})
    assert (result.verdict, unverified(result)) == ("unproven", [part])


@pytest.mark.parametrize("blocks_proof, parts", [(True, ["data"]), (False, [])])
def test_a_rule_that_lacked_its_evidence_takes_back_its_part(blocks_proof, parts):
    assert (
        unverified(judged(replayed(), checks=[Check("repeated-order", "skipped", "one epoch", blocks_proof)])) == parts
    )


def test_a_finding_overrules_the_replay():
    result = judged(replayed(), [Finding("shared-noise", "one mask", "seed by rank")])
    assert (result.verdict, result.is_exhaustive) == ("different", True)
    assert [(row.part, row.codes) for row in result.coverage if row.codes] == [("noise", ("shared-noise",))]


def test_a_difference_that_no_rule_names_is_never_same():
    result = judged(replayed(Coverage("state", "different", "2 tensors")))
    assert (result.verdict, result.is_exhaustive) == ("unproven", False)
