"""Parameters, state, noise, optimizer, schedule and length: where each differs, and its correct look-alike."""

import pytest
from direct.built import STEPS, TENSORS, gradient, only_gap, report, sharing, status, trial

from samerun._core.replay import Difference, Moved, Start
from samerun._driver.compare import Outcome, length, noise, optimizer, parameters, schedule, state
from samerun._driver.pairing.paired_steps import Reach

FIRST_STEPS = Reach([(0, STEPS)], ([], []))


def with_facts(theirs, own, **options):
    return trial(report(facts=theirs), report(facts=own, **options))


def stopped(**options):
    """A replay of the first steps of two long runs."""
    runs = [sharing(range(400), ends=options.pop("ends", True)) for _ in range(2)]
    sides = report(ending="stopped"), report(ending="stopped", facts=options.pop("facts", None))
    return trial(*sides, runs=runs, **{"reach": FIRST_STEPS, **options})


def updating(found):
    return optimizer.compare(found, moves_with_the_rate=False, is_explained=False, state_differs=False)


def test_a_part_is_unverified_until_something_was_compared():
    assert status(Outcome()) == status(Outcome("3 steps", doubt="cut short")) == "unverified"


def test_equal_sides_are_equal_in_what_they_have():
    found = trial()
    assert {status(part.compare(found)) for part in (parameters, schedule, length)} == {"equal"}
    assert status(updating(found)) == "equal"
    assert status(noise.compare(found)) == status(state.compare(found, True)) == "absent"


def starting(deviation=0.1, correlation=0.0, setup=(1,), initialiser="normal_"):
    start = Start(TENSORS[0], "trained", 1.4, correlation, 4096, (0.0, 0.0), (0.1, deviation), None)
    own = report(starts=[start], setup=list(setup), initialisers={TENSORS[0]: initialiser})
    return parameters.compare(trial(report(setup=[0], initialisers={TENSORS[0]: "normal_"}), own))


def test_other_draws_from_one_initialiser_are_no_difference():
    assert status(starting()) == "equal"


@pytest.mark.parametrize(
    "change", [{"deviation": 0.2}, {"correlation": 1.0}, {"setup": [0]}, {"initialiser": "uniform_"}]
)
def test_weights_that_no_seed_explains_differ(change):
    assert only_gap(starting(**change))[0] == "start"


def test_a_tie_that_is_lost_later():
    lead, own = report(facts={"ties": [[TENSORS]]}), report(facts={"ties": [[]]}, since=4)
    own.tables[0] = lead.tables[1]
    assert only_gap(parameters.compare(trial(lead, own))) == ("ties", "separate", "one tensor", 4)


def moving(kind, error, turns, is_forward_equal=True):
    moved = [Moved(turn, kind, Difference("net/average", error, 1.0, 1.0 + error, 1.0), None) for turn in turns]
    kept = {"kinds": {"net/average": kind}, "moving": ["net/average"]}
    return state.compare(trial(report(**kept), report(moved=moved, **kept)), is_forward_equal)


def test_an_average_that_moves_otherwise():
    assert only_gap(moving("copy", 0.1, [3])) == ("state", "by 1.1", "by 1", 2)
    assert status(moving("copy", 1e-5, [3])) == "equal"


def test_a_buffers_small_slip_counts_once_it_lasts():
    assert status(moving("buffer", 0.01, [3])) == "equal"
    assert status(moving("buffer", 0.01, [2, 3, 4])) == "different"


def test_buffers_are_unverified_while_the_forward_passes_differ():
    assert status(moving("buffer", 0.5, [2, 3, 4], is_forward_equal=False)) == "unverified"


def test_state_that_only_the_reference_keeps():
    lead = report(kinds={"ema/weight": "copy"}, moving=["ema/weight"])
    assert only_gap(state.compare(trial(lead), True))[:3] == ("state", "not there", "kept and moved")


def test_a_dropout_rate():
    key = "dropout net/drop:0"
    assert only_gap(noise.compare(with_facts({key: [0.1]}, {key: [0.5]}))) == ("dropout", "0.5", "0.1", 0)
    assert status(noise.compare(with_facts({key: [0.1]}, {key: [0.1]}))) == "equal"


def test_a_layer_that_one_rank_has_no_tokens_for_is_no_difference():
    facts = {"dropout net/expert:0": [0.1]}
    assert status(noise.compare(trial(report(facts=facts), report(facts=facts), report(rank=1)))) == "equal"


def test_a_setting_that_changes_late():
    found = trial(report(), report(settings={"momentum": 0.5}, since=4))
    assert only_gap(updating(found)) == ("optimizer", "0.5", "0.9", 4)
    assert not optimizer.compare(found, moves_with_the_rate=True, is_explained=False, state_differs=False).gaps


def test_another_rule_counts_only_where_it_moves_the_weights_otherwise():
    other = report(optimizer="Adam", updates=[gradient(times=3)])
    assert only_gap(updating(trial(report(), other))) == ("optimizer", "Adam", "SGD", 0)
    assert status(updating(trial(report(optimizer="AdamW"), report(optimizer="Adam")))) == "equal"


def test_a_clipping_limit():
    assert only_gap(updating(with_facts({"clip norm": [1.0]}, {"clip norm": [5.0]})))[1:3] == ("to 5", "to 1")
    assert status(updating(with_facts({"clip norm": [1e9]}, {"clip norm": [1e6]}))) == "equal"


def test_clipping_on_one_side_may_take_effect_in_a_step_that_was_left_out():
    assert status(updating(stopped(facts={"clip norm": [1.0]}))) == "unverified"
    assert status(updating(with_facts({}, {"clip norm": [1.0]}))) == "equal"


def test_a_rate_that_changes_late():
    assert only_gap(schedule.compare(trial(report(), report(settings={"lr": 0.01}, since=5)))) == (
        "rate",
        "0.01",
        "0.1",
        5,
    )


def test_a_layer_that_is_left_in_evaluation_mode():
    found = with_facts({"modes net": [[]]}, {"modes net": [["drop"]]})
    assert only_gap(schedule.compare(found)) == ("mode", "in evaluation mode", "in training mode", 0)


def test_a_long_runs_schedule_needs_its_end_and_every_change():
    assert status(schedule.compare(stopped())) == "equal"
    assert status(schedule.compare(stopped(ends=False))) == "unverified"
    assert "step 71" in schedule.compare(stopped(reach=Reach([(0, STEPS)], ([], []), {70: "modes"}))).doubt


def test_a_side_that_stops_sooner():
    assert only_gap(length.compare(trial(report(), report(4)))) == ("length", "4 steps", "6 steps", 4)


def test_the_length_of_a_long_run_needs_its_end():
    assert length.compare(stopped()).extent == "both take 100 steps"
    assert status(length.compare(stopped(ends=False))) == "unverified"
