import math

import pytest
from direct.built import STEPS, TENSORS, gradient, report, trial
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun._driver.evidence.gradients import scale_of


def always(**error):
    return {turn: [gradient(name, **error) for name in TENSORS] for turn in range(STEPS)}


def differing(own, nudged=None):
    found = trial(report(), report(gradients=own), nudged=report(gradients=nudged))
    return [step.index for step in found.differing]


@pytest.mark.parametrize(
    "floor, error, differs", [(0, 5e-6, False), (0, 1e-4, True), (1e-4, 5e-4, False), (1e-4, 5e-3, True)]
)
def test_the_tolerance_follows_the_models_own_rounding(floor, error, differs):
    assert differing(always(off=error), always(off=floor)) == list(range(STEPS)) * differs


def test_one_noisy_step_of_the_reference_hides_no_lasting_fault():
    assert differing(always(off=1e-3), {2: [gradient(name, off=1e-2) for name in TENSORS]})[:3] == [0, 1, 2]


def test_a_single_slip_is_excused_only_where_the_reference_slips_too():
    slip = [gradient(name, off=1e-3) for name in TENSORS]
    assert differing({4: slip}, {1: slip}) == []
    assert differing({4: slip}) == [4]


def test_a_gradient_that_is_not_a_number_differs():
    assert differing({3: [gradient(off=math.nan), gradient(TENSORS[1])]}) == [3]


def test_the_worst_rank_counts():
    assert len(trial(report(), report(), report(gradients=always(off=0.1), rank=1)).differing) == STEPS


def test_steps_on_other_samples_are_not_compared():
    own = report(gradients=always(off=0.5))
    for step in own.steps[2:]:
        step.ids = [None] * 4
    assert [step.index for step in trial(report(), own).steps] == [0, 1]


def test_clipping_hides_no_scale():
    lead, own = report(), report()
    lead.steps[0].clip, own.steps[0].clip = (3.0, 1.0), (6.0, 1.0)
    (step,) = trial(lead, own).differing
    assert scale_of(step)[0] == pytest.approx(2)


@pytest.mark.parametrize("times, differs", [(1.25, False), (2, True)])
def test_a_padded_last_batch_explains_only_its_own_factor(times, differs):
    own = report(gradients={5: [gradient(name, times) for name in TENSORS]})
    assert bool(trial(report(), own, still={5: 4 / 3}).differing) == differs


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.floats(0.01, 64).filter(lambda factor: abs(factor - 1) > 0.01))
def test_any_factor_is_measured_and_an_error_beside_it_is_no_factor(factor):
    assert scale_of(trial(report(), report(gradients=always(times=factor))).steps[0])[0] == pytest.approx(factor)
    assert scale_of(trial(report(), report(gradients=always(times=factor, off=0.1))).steps[0]) is None
