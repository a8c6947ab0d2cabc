import math

import numpy as np
import pytest
from scipy import integrate, stats

from samerun._core.errors import SamerunError
from samerun._driver.trials import statistics
from samerun._driver.trials.judge import judge
from samerun._driver.trials.metrics import Point
from samerun._driver.trials.outcome import Outcome

SCORES = np.array([0.81, 0.85, 0.79, 0.83, 0.88, 0.80, 0.84, 0.86])
NOISE = np.array([1, -2, 0, 2, -1, 1, -1, 0]) / 1000


def pairs(reference, candidate):
    def run(seed, value):
        return Outcome(seed, "crashed" if value is None else "ok", value)

    return [(run(seed, a), run(seed, b)) for seed, (a, b) in enumerate(zip(reference, candidate, strict=True))]


def test_the_bound_is_where_the_mixture_likelihood_ratio_reaches_its_threshold():
    for seeds in (5, 12):
        t = statistics.multiplier(seeds)
        mixed, _ = integrate.quad(
            lambda effect, t=t, n=seeds: stats.nct.pdf(t, n - 1, effect * n**0.5) * stats.norm.pdf(effect, 0, 3**0.5),
            -2,
            9,
        )
        assert mixed / stats.t.pdf(t, seeds - 1) == pytest.approx(1 / 0.042, rel=1e-3)
    for seeds in (2, 3, 4):
        assert statistics.multiplier(seeds) == pytest.approx(stats.t.isf(0.0005, seeds - 1), rel=1e-3)


@pytest.mark.parametrize("shape", ["normal", "skewed", "collapsing", "coarse"])
def test_the_interval_holds_at_every_look_at_once(shape):
    rng, size = np.random.default_rng(1), (2, 2000, 30)
    reference, candidate = {
        "normal": rng.normal(size=size),
        "skewed": rng.lognormal(size=size),
        "collapsing": rng.normal(size=size) - 15 * (rng.random(size) < 0.1),
        "coarse": rng.binomial(10, 0.8, size),
    }[shape]
    looks = [statistics.paired(reference[:, :seeds], candidate[:, :seeds]) for seeds in range(2, 31)]
    assert np.any([(look.low > 0) | (look.high < 0) for look in looks], axis=0).mean() < 0.05


def test_swapping_or_rescaling_the_sides_does_the_same_to_the_answer():
    rng = np.random.default_rng(2)
    for _ in range(100):
        a, b = rng.normal(size=(2, rng.integers(2, 15))) + np.array([[0], [rng.choice([0, 4])]])
        plain, swapped = judge(pairs(a, b), 3), judge(pairs(100 * b + 7, 100 * a + 7), 300)
        assert swapped.verdict == plain.verdict
        assert swapped.interval == pytest.approx([-100 * bound for bound in plain.interval[::-1]])


def test_pairing_finds_a_gap_far_smaller_than_the_spread_between_seeds():
    result = judge(pairs(SCORES, SCORES + NOISE - 0.01), None)
    assert (result.verdict, result.gap) == ("different", pytest.approx(-0.01))
    assert result.interval[0] < -0.01 < result.interval[1] < 0


def test_equivalent_needs_a_margin_and_five_seeds_and_says_what_it_could_miss():
    close = pairs(SCORES, SCORES + NOISE)
    assert judge(close, None).verdict == judge(close[:4], 0.5).verdict == "undecided"
    result = judge(close, 0.01)
    assert result.verdict == "equivalent"
    assert (1 - result.missable_rate) ** 8 == pytest.approx(0.05)


def test_a_real_gap_inside_the_margin_is_equivalent_and_one_that_may_be_waits():
    shifted = pairs(SCORES, SCORES + NOISE + 0.01)
    assert judge(shifted, 0.05).verdict == "equivalent"
    assert judge(shifted, 0.011, last_look=False).verdict == "undecided"
    assert judge(shifted, 0.011, last_look=True).verdict == "different"


def test_the_estimate_of_further_runs_is_about_what_it_then_takes():
    reference, candidate = np.tile(SCORES, 8), np.tile(SCORES + NOISE + 0.001, 8)
    estimate = 8 + judge(pairs(reference, candidate)[:8], None).runs_needed
    taken = next(n for n in range(8, 64) if judge(pairs(reference, candidate)[:n], None).is_final)
    assert abs(estimate - taken) <= 5


def test_three_coarse_scores_with_one_difference_prove_nothing_and_three_far_apart_do():
    assert judge(pairs([0.80, 0.82, 0.84], [0.82, 0.84, 0.86]), None).verdict == "undecided"
    assert judge(pairs([0.901, 0.912, 0.905], [0.502, 0.515, 0.503]), None).verdict == "different"


def test_a_seed_that_changes_nothing_gives_no_certain_result():
    for candidate in (0.8, 0.5):
        result = judge(pairs([0.8] * 9, [candidate] * 9), 0.1)
        assert (result.verdict, result.reason, result.interval[1]) == ("undecided", "seed-has-no-effect", math.inf)


def test_a_saturated_metric_is_judged_when_its_curve_shows_that_the_seed_mattered():
    runs = [Outcome(seed, "ok", 1.0, curve=(Point(seed / 10), Point(1.0))) for seed in range(5)]
    assert judge(list(zip(runs, runs, strict=True)), 0.01).verdict == "equivalent"


def test_a_side_that_ignores_the_seed_counts_as_one_run():
    varied = np.tile(SCORES, 4)
    lucky = judge(pairs([0.88] * 32, varied), 0.5)
    assert (lucky.verdict, lucky.unseeded) == ("undecided", ("reference",))
    assert judge(pairs([500.0] * 32, varied), None).verdict == "different"


def test_failures_on_one_side_block_equivalent_and_enough_of_them_are_a_difference():
    once = judge(pairs([*SCORES, 0.8], [*(SCORES + NOISE), None]), 0.01)
    assert (once.verdict, once.reason, once.runs, once.compared) == ("undecided", "uneven-failures", 9, 8)
    assert judge(pairs([*SCORES, None], [*(SCORES + NOISE), None]), 0.01).verdict == "equivalent"
    often = judge(pairs(np.arange(11), [None] * 11), None)
    assert (often.verdict, often.reason) == ("different", "failures")
    assert judge(pairs([1, None] * 10, [None, 1] * 10), None).verdict == "undecided"


@pytest.mark.parametrize("margin", [0, -1, math.nan, math.inf])
def test_a_margin_must_be_positive(margin):
    with pytest.raises(SamerunError, match="--margin"):
        judge([], margin)
