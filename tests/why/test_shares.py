"""The arithmetic of a split, and the study around it with a scoring program in place of training."""

import dataclasses
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest

from samerun._core.findings import Finding, Location, Result, Side
from samerun._driver.launch import parse_command
from samerun._driver.report import why, why_page, why_wording
from samerun._driver.trials.executors import make_executor
from samerun._driver.trials.metrics import Metric
from samerun._driver.trials.runner import Runner
from samerun._driver.trials.setups import Setup
from samerun._driver.trials.statistics import estimate
from samerun._driver.why.causes import Cause, Diagnosis
from samerun._driver.why.explaining import Plan, explain, part_of
from samerun.cli import main

# score SEED PENALTY
SCORE = """\
[ "$1 $2" = "$CRASH_AT" ] && exit 1
awk -v s="$1" -v p="$2" 'BEGIN { printf "accuracy: %.5f\\n", .8 + s % 101 / 1000 + s * (7 + p) % 13 / 9000 - p / 100 }'
"""


def test_the_interval_of_a_share_holds_at_every_look():
    chance = np.random.default_rng(0)
    missed = 0
    for _ in range(300):
        shared = chance.normal(size=12)
        gaps, parts = -5 + shared + chance.normal(size=12), -1.5 + shared / 2 + chance.normal(size=12)
        intervals = [part_of(parts[:n], gaps[:n]).share_interval for n in range(1, 13)]
        missed += any(not low <= 0.3 <= high for low, high in intervals)
    assert missed <= 0.05 * 300
    assert all(map(math.isfinite, intervals[-1]))
    for bound in intervals[-1]:
        edge = estimate(parts - bound * gaps)
        assert min(abs(edge.low), abs(edge.high)) < 1e-9


def test_a_share_of_a_gap_that_may_be_nothing_has_no_bounds():
    assert part_of(np.ones(6), np.array([1.0, -1, 2, -2, 1, 0])).share_interval == (-math.inf, math.inf)


@dataclasses.dataclass(frozen=True)
class Scored(Diagnosis):
    """Each side's penalty, by the codes that are undone on it."""

    penalty: object = None

    def _cured(self, setup, causes):
        codes = sorted(cause.name for cause in causes)
        name = f"{setup.name} without {', '.join(codes)}" if codes else setup.name
        return scoring(name, self.penalty(setup.name, codes))


def scoring(name, penalty):
    return Setup(name, lambda seed: parse_command(f"sh score.sh {seed} {penalty}"))


@pytest.fixture
def explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("score.sh").write_text(SCORE)
    Path("train.py").write_text("print('<script>')\n")

    def cause(code, obstacle="", **evidence):
        return Cause((Finding(code, "<i>seen</i>", "", Location("train.py", 1), evidence=evidence),), obstacle)

    def run(penalty, max_runs=8, **evidence):
        sides = [scoring(name, penalty(name, [])) for name in ("reference", "candidate")]
        result = Result((), (), None, Side("", 2, 1, 1, "cpu", "finished"))
        causes, others = (cause("small"), cause("large", **evidence)), (cause("stubborn", "there is no remedy for it"),)
        plan = Plan(Scored(*sides, result, None, causes, others, penalty))
        with Runner(Metric("accuracy"), make_executor(sides)) as runner:
            explanation = explain(plan, runner, None, max_runs, lambda text, share: None)
        return plan, explanation, " ".join(why.to_terminal(explanation, io.StringIO()).split())

    return run


def stacked(side, undone):
    return (
        0 if side == "reference" else 20 - 4 * ("small" in undone) - 10 * ("large" in undone) - 2 * (len(undone) == 2)
    )


def test_shares_overlap_and_what_is_left_in_every_format(explained):
    plan, explanation, text = explained(stacked)
    report = json.loads(why.to_json(explanation))
    assert (report["format"], report["verdict"], report["runs"]) == (1, "different", 5)
    assert report["interval"][0] < report["gap"] < report["interval"][1] < 0
    assert [cause["codes"] for cause in report["causes"]] == [["large"], ["small"], ["stubborn"]]
    parts = [*(cause["part"] for cause in report["causes"][:2]), *(report[k] for k in ("together", "left", "overlap"))]
    assert [part["share"] for part in parts] == pytest.approx([0.5, 0.2, 0.8, 0.2, 0.1], abs=0.01)
    assert "Undoing large closes 50% of that gap" in text
    assert "stubborn was not undone: there is no remedy" in text
    assert "together they explain 10 points more" in text
    assert "25 made now and 0 reused" in text
    assert "at most 40 runs" in why_wording.cost(plan, 8)
    assert "| together |" in why.to_markdown(explanation)
    page = why_page.to_html(explanation)
    assert "The gap split by cause" in page
    assert "<script>" not in page
    assert "<i>" not in page
    assert "0 made now and 25 reused" in explained(stacked)[2]


def test_a_fault_that_both_sides_have_explains_nothing(explained):
    def penalty(side, undone):
        return 10 * ("large" not in undone) + 5 * (side == "candidate" and "small" not in undone)

    _, explanation, text = explained(penalty, reference="has the same fault")
    shares = {cause.name: part.share for cause, part in explanation.split.causes}
    assert shares == pytest.approx({"small": 1, "large": 0}, abs=0.03)
    assert "undone on both sides" in text


def test_no_run_is_spent_on_causes_without_a_gap(explained):
    _, explanation, text = explained(lambda side, undone: 0, max_runs=3)
    assert explanation.split is None
    assert not list(Path(".samerun/trials").glob("*without*"))
    assert "no gap" in text
    assert json.loads(why.to_json(explanation))["left"] is None
    assert "split by cause" not in why_page.to_html(explanation)


def test_the_command_fails_when_undecided_and_leaves_no_report_without_a_verdict(explained, monkeypatch):
    result = Result((), (), None, Side("", 2, 1, 1, "cpu", "finished"))
    monkeypatch.setattr(
        "samerun._driver.why.causes.diagnose", lambda first, second, *_: Diagnosis(first, second, result, None)
    )
    sides = ["--reference", "sh score.sh {seed} 0", "--candidate", "sh score.sh {seed} 0"]
    flags = ["why", *sides, "--max-runs", "2", "--json", "why.json", "--metric"]
    assert [main([*flags, "accuracy", *more]) for more in ([], ["--no-require-proof"])] == [1, 0]
    assert json.loads(Path("why.json").read_text())["verdict"] == "undecided"
    assert (main([*flags, "f1"]), Path("why.json").exists()) == (2, False)


def test_a_crashed_run_is_reported_and_its_seed_replaced(explained, monkeypatch):
    monkeypatch.setenv("CRASH_AT", "20014 16")
    _, explanation, text = explained(stacked)
    assert (len(explanation.rounds), explanation.split.seeds) == (6, 5)
    assert "1 run of the candidate without small" in text
