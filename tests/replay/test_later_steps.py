"""What begins after the first steps is compared too: in every step of a short run, and where a long one changes."""

import pytest
from programs import AVERAGE_BY_HAND, BROADCAST_BY_HAND, PARTS, lines, program
from verdicts import assert_names, assert_same, part

LOGITS = "hidden = model(x)\nloss = F.cross_entropy(hidden, y)"
# 240 steps, of which 20 are real.
LONG = {"dataset": "dataset, epochs = TensorDataset(X.repeat(4, 1), Y.repeat(4)), 6"}
SKIMMED = {"max_samples": 480}


def with_term(term, **parts):
    return program(loss=lines(LOGITS, term), **parts)


def rows(count):
    return f"dataset = TensorDataset(X[:{count}], Y[:{count}])"


@pytest.mark.parametrize(
    ("term", "code", "line"),
    [
        ("if epoch:\n    loss = loss + hidden.mean(0).square().sum()", "batch-coupling", "hidden.mean(0)"),
        ("loss = F.cross_entropy(hidden, y, torch.tensor([1.0, 2, 9]) if epoch else None)", "loss-weighting", "1.0, 2"),
    ],
    ids=["a branch", "class weights"],
)
def test_a_fault_that_begins_in_the_second_epoch(check_script, term, code, line):
    result = check_script(with_term(term))
    assert "step 11" in assert_names(result, code, line).evidence["candidate"]
    assert result.is_exhaustive


def test_a_late_term_that_grows_with_the_processes(check_script):
    result = check_script(with_term("loss = loss + epoch * world * hidden.square().mean()"))
    assert assert_names(result, "objective-mismatch", "hidden.square()").evidence["step"] == 11


def test_a_correct_late_term_with_noise_is_proved(check_script):
    term = "if epoch == 5:\n    loss = loss + (hidden - torch.randn_like(hidden)).square().mean()"
    result = check_script(with_term(term, dataset="dataset, epochs = TensorDataset(X, Y), 6"))
    assert_same(result)
    assert (result.proof["steps"], result.notices) == (60, ())


@pytest.mark.parametrize("count", [228, 233], ids=["as it is", "padded"])
def test_a_short_last_batch_that_is_scaled_wrongly(check_script, count):
    loss = lines(LOGITS, "loss = loss * (1 if len(x) == batch else world)")
    finding = assert_names(check_script(program(dataset=rows(count), loss=loss)), "gradient-scale", "cross_entropy")
    assert "step 10" in finding.message


@pytest.mark.parametrize(
    "loader",
    [PARTS["loader"], PARTS["loader"].replace("sampler=sampler", "sampler=sampler, drop_last=world > 1")],
    ids=["padded", "dropped"],
)
def test_a_last_batch_that_is_only_padded_or_dropped_is_correct(check_script, loader):
    late = with_term("loss = loss + epoch * hidden.square().mean()", dataset=rows(233), loader=loader)
    assert_same(check_script(late))


def test_a_coupling_term_on_a_hidden_layer_is_placed_in_the_loss(check_script):
    parts = {
        "net": "net = nn.ModuleList([nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, 3)])",
        "wrap": BROADCAST_BY_HAND,
        "loss": "codes = net[0](x)\nloss = F.cross_entropy(net[1](codes), y)\nloss += codes.mean(0).square().sum()",
        "backward": lines(PARTS["backward"], AVERAGE_BY_HAND),
    }
    assert_names(check_script(program(**parts)), "batch-coupling", "codes.mean(0)")


def test_an_optimizer_that_goes_stale_later(check_script):
    end = "if world > 1:\n    net.load_state_dict({k: v.clone() for k, v in net.state_dict().items()}, assign=True)"
    parts = {"wrap": BROADCAST_BY_HAND, "backward": lines("net.zero_grad()\nloss.backward()", AVERAGE_BY_HAND)}
    finding = assert_names(check_script(program(end=end, **parts)), "stale-optimizer", "SGD")
    assert finding.evidence["step"] == 11


def test_a_tie_by_storage_that_does_not_last(check_script):
    net = "net = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))\nnet[2].weight.data = net[0].weight.data"
    end = "if world > 1:\n    net[2].weight.data = net[2].weight.data.clone()"
    assert assert_names(check_script(program(net=net, end=end)), "untied-weights", "nn.Linear").evidence["step"] == 11
    assert_same(check_script(program(net=net)))


@pytest.mark.parametrize(
    ("parts", "code", "line"),
    [
        ({"loss": "loss = F.cross_entropy(model(x), y, label_smoothing=0.1 * world * (epoch == 3))"},
         "objective-mismatch", "smoothing"),
        ({"loss": lines(LOGITS, "if epoch == 3:\n    loss = loss + hidden.mean(0).square().sum()")},
         "batch-coupling", "mean(0)"),
        ({"end": "optimizer.param_groups[0]['momentum'] = 0.5 / world if epoch == 2 else 0.5"},
         "optimizer-mismatch", "SGD"),
    ],
    ids=["a constant", "a term on both sides", "a setting"],
)  # fmt: skip
@pytest.mark.thorough
def test_a_change_for_one_epoch_of_a_skimmed_run(check_script, parts, code, line):
    assert_names(check_script(program(**LONG, **parts), **SKIMMED), code, line)


def test_a_correct_change_in_a_skimmed_run_is_replayed_and_proved(check_script):
    result = check_script(with_term("loss = loss + 0.5 * (epoch == 3) * hidden.square().mean()", **LONG), **SKIMMED)
    assert_same(result)
    assert "later change" in part(result, "schedule").extent
