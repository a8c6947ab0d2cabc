import pytest
from direct.built import only_gap, report, status, trial

from samerun._core.replay import PADDED_LOSS, Line, ModelCall
from samerun._driver.compare import evaluation


def printing(*texts, evaluates=True):
    """A side that evaluates after its last steps, and prints one line each time."""
    turns = list(range(7 - len(texts), 7))
    calls = {"evaluate": ModelCall(None, turns=turns)} if evaluates else {}
    return report(lines=[Line(turn, text, None) for turn, text in zip(turns, texts, strict=True)], model_calls=calls)


def compared(theirs, own, spoiled, again=None):
    lead = printing(*theirs)
    numbers = evaluation.Numbers(trial(lead, printing(*own), nudged=printing(*spoiled)))
    return evaluation.compare(numbers, lambda: [printing(*again) if again else lead])


def test_a_number_that_comes_from_an_evaluation_is_compared():
    outcome = compared(["accuracy 0.53"], ["accuracy 0.97"], ["accuracy 0.10"])
    assert only_gap(outcome) == ("reported", "0.97", "0.53", 5)
    assert "`accuracy`" in outcome.gaps[0].what


@pytest.mark.parametrize(
    "own",
    [
        "accuracy 0.53, train loss 0.91, took 1.5 s",
        "accuracy 0.54, train loss 0.70, took 1.5 s",
        "accuracy 0.53, train loss 0.70, took 9.9 s",
        "Acc@top: 0.53",
    ],
    ids=["one rank's training loss", "a last digit", "a time", "other words"],
)
def test_what_is_no_difference(own):
    theirs, spoiled = "accuracy 0.53, train loss 0.70, took 1.5 s", "accuracy 0.10, train loss 0.70, took 2.5 s"
    assert status(compared([theirs], [own], [spoiled])) == "equal"


def test_a_last_digit_that_is_off_time_after_time_is_a_difference():
    theirs, own = ["loss 0.51", "loss 0.61", "loss 0.71"], ["loss 0.52", "loss 0.62", "loss 0.72"]
    assert status(compared(theirs, own, ["loss 9.00"] * 3)) == "different"


def test_a_number_that_the_reference_does_not_repeat_accuses_nobody():
    assert not compared(["score 0.53"], ["score 0.97"], ["score 0.10"], again=["score 0.80"]).gaps


def test_a_nan_differs_from_a_number():
    assert status(compared(["loss 0.53"], ["loss nan"], ["loss 9.00"])) == "different"


def test_absence_needs_both_sides():
    def outcome(own):
        return evaluation.compare(evaluation.Numbers(trial(report(), own)), list)

    assert status(outcome(report())) == "absent"
    assert status(outcome(printing("accuracy 0.5"))) == "unverified"


@pytest.mark.parametrize("batch, expected", [((8, 16), "equal"), ((4, 8), "equal"), ((7, 14), "unverified")])
def test_padding_is_excused_only_at_the_references_batch_size(batch, expected):
    lead, own = printing("eval_loss 0.53"), printing("eval_loss 0.53")
    lead.evaluation_batch, own.evaluation_batch, own.neutralised = (8, 8), batch, [PADDED_LOSS]
    numbers = evaluation.Numbers(trial(lead, own, nudged=printing("eval_loss 9.00")))
    assert status(evaluation.compare(numbers, list)) == expected


@pytest.mark.parametrize(
    "line, expected",
    [("Epoch 1/1 ━━ {0}/{0}", "equal"), ("{0}/{0} 9.1it/s", "equal"), ("best split/score {0}", "unverified")],
)
def test_a_line_that_the_rerun_lacks_is_in_doubt_unless_it_is_a_progress_bar(line, expected):
    lead, own = printing("accuracy 0.53"), printing("accuracy 0.53")
    lead.lines.append(Line(6, line.format(12), None))
    own.lines.append(Line(6, line.format(6), None))
    numbers = evaluation.Numbers(trial(lead, own, nudged=printing("accuracy 0.10")))
    assert status(evaluation.compare(numbers, lambda: [lead])) == expected
