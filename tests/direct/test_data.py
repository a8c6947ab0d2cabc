import random

import pytest
from direct.built import STEPS, only_gap, report, sharing, status, trial

from samerun._core.replay import Census, Sample, Sampled
from samerun._driver.compare import data, sampling


def summary(number, scale=1.0):
    """An input, and a label that tells the samples apart."""
    return [[7.0, 0.01 * number * scale, scale, 0.3 * number * scale], [float(number)]]


def by_content(own, held=None):
    """The reference trains on the samples 1 to 24, and holds 100. `held` is what the candidate's data set holds."""

    def side(summaries):
        return report(samples=[Sample(0, place, one) for place, one in enumerate(summaries, 1)])

    def census():
        sides = list(map(summary, range(1, 101))), held
        return [[report(censuses=[Census(0, 0, samples, True)] if samples else [])] for samples in sides]

    found = trial(side(map(summary, range(1, 4 * STEPS + 1))), side(own))
    found.instructions.substitute = True
    return data.compare(found, census)


@pytest.mark.parametrize("order", [range(1, 25), range(24, 0, -1)])
def test_the_same_samples_in_any_order_and_up_to_rounding(order):
    assert status(by_content(summary(number, 1 + 1e-6) for number in order)) == "equal"


def test_another_normalisation():
    outcome = by_content(summary(number, 2) for number in range(1, 25))
    assert only_gap(outcome)[0] == "sample"
    assert outcome.gaps[0].what.startswith("24 of 24 samples differ; part 1")


def test_other_samples_are_looked_for_in_the_data_sets():
    own = list(map(summary, range(50, 74)))
    assert status(by_content(own, list(map(summary, range(1, 101))))) == "equal"
    assert only_gap(by_content(own, list(map(summary, range(50, 101)))))[:3] == ("missing", "51", "100")
    assert status(by_content(own)) == "unverified"


def choosing(theirs, own, length=200):
    sides = (
        report(sampled=[Sampled(0, list(one), length, None, complete=True) for one in side]) for side in (theirs, own)
    )
    return sampling.compare(trial(*sides), 0)


def test_a_pass_may_lose_a_last_batch_and_no_more():
    assert status(choosing([range(200)], [range(197)])) == "equal"
    assert only_gap(choosing([range(200)], [range(100)]))[:3] == ("missing", "100 samples", "200")


@pytest.mark.parametrize("seed", range(20))
def test_samplers_with_replacement_differ_only_by_their_odds(seed):
    draw = random.Random(seed)

    def passes(weights=None):
        return [draw.choices(range(200), weights, k=200) for _ in range(6)]

    assert not choosing(passes(), passes()).gaps
    assert only_gap(choosing(passes(), passes([9] * 40 + [1] * 160)))[0] == "sampling"


@pytest.mark.parametrize("length, is_lost", [(100, False), (96, True), (50, True)])
def test_a_data_set_may_be_cut_to_divide_evenly(length, is_lost):
    shares = [range(rank, length, 2) for rank in range(2)]
    runs = sharing(range(101)), sharing(*shares, batch=2)
    assert bool(sampling.sizes(trial(runs=runs), 0).gaps) == is_lost


def test_steps_of_another_size_are_no_short_last_batch():
    assert not sampling.batch_sizes(trial(uneven={5: (3, 4)})).gaps
    outcome = sampling.batch_sizes(trial(uneven=dict.fromkeys(range(2, 6), (4, 8))))
    assert only_gap(outcome) == ("batch", "8 samples", "4", 2)
