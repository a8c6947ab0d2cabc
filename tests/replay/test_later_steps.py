"""A loss that changes after the first steps is replayed up to the change."""

import pytest
from programs import AVERAGE_BY_HAND, BROADCAST_BY_HAND, PARTS, lines, program
from verdicts import assert_clean, assert_names, assert_same

LOGITS = "hidden = model(x)\nloss = F.cross_entropy(hidden, y)"
ODD = "dataset = TensorDataset(X[:233], Y[:233])"


def with_term(term, **parts):
    return program(loss=lines(LOGITS, term), **parts)


@pytest.mark.parametrize(
    ("term", "code", "line"),
    [
        ("if epoch:\n    loss = loss + hidden.mean(0).square().sum()", "batch-coupling", "hidden.mean(0)"),
        ("loss = loss + epoch * hidden.mean(0).square().sum()", "batch-coupling", "hidden.mean(0)"),
        ("loss = F.cross_entropy(hidden, y, torch.tensor([1.0, 2, 9]) if epoch else None)", "loss-weighting", "1.0, 2"),
    ],
    ids=["a branch", "a factor of zero", "class weights"],
)
def test_a_fault_that_begins_in_the_second_epoch(check_script, term, code, line):
    assert "step 11" in assert_names(check_script(with_term(term)), code, line).evidence["candidate"]


def test_a_correct_late_term_is_proved_too(check_script):
    result = check_script(with_term("loss = loss + epoch * hidden.square().mean()"))
    assert_same(result)
    assert (result.proof["steps"], result.notices) == (5, ())


def test_late_noise_accuses_nobody(check_script):
    term = "if epoch == 5:\n    loss = loss + (hidden - torch.randn_like(hidden)).square().mean()"
    result = check_script(with_term(term, dataset="dataset, epochs = TensorDataset(X, Y), 6"))
    assert_clean(result)
    assert result.verdict == "unproven"
    assert "changes at step 51" in result.checks[0].reason and "randn_like" in result.checks[0].reason


def test_an_epochs_short_last_batch_on_the_way_is_not_judged(check_script):
    loss = lines(LOGITS, "loss = (loss + epoch * hidden.abs().mean()) * (1 if len(x) == batch else world)")
    assert_same(check_script(program(dataset="dataset = TensorDataset(X[:228], Y[:228])", loss=loss)))


def test_a_change_that_cannot_be_reached_is_named(check_script):
    result = check_script(with_term("loss = loss + epoch * hidden.square().mean()", dataset=ODD))
    assert_same(result)
    assert "From step 11 on" in result.notices[0]


def test_a_late_difference_with_no_cause_is_unproven(check_script):
    result = check_script(with_term("loss = loss + epoch * world * hidden.square().mean()"))
    assert_clean(result)
    assert result.verdict == "unproven"
    assert "--replay-steps 12" in result.checks[0].reason


def test_a_coupling_term_on_a_hidden_layer_is_placed_in_the_loss(check_script):
    parts = {
        "net": "net = nn.ModuleList([nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, 3)])",
        "wrap": BROADCAST_BY_HAND,
        "loss": "codes = net[0](x)\nloss = F.cross_entropy(net[1](codes), y)\nloss += codes.mean(0).square().sum()",
        "backward": lines(PARTS["backward"], AVERAGE_BY_HAND),
    }
    assert_names(check_script(program(**parts)), "batch-coupling", "codes.mean(0)")
