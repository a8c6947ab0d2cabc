"""Checks against a pin, with the code that it was made from gone."""

import lzma
import re
import shutil
import struct
from pathlib import Path

import pytest
import torch
from programs import lines, program
from verdicts import alarms, assert_names, assert_same, part

from samerun._core.replay import Report, Sample
from samerun._core.secrets import Secrets
from samerun._driver.pins import condensing
from samerun._tensors.sketches import of_sample

thorough = pytest.mark.thorough

NET = """
    net = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 3), nn.PReLU())
    nn.init.uniform_(net[4].weight)
    average = torch.optim.swa_utils.AveragedModel(net, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    print("a sample:", X[0].tolist(), "my secret diary, day 3")
"""
RECIPE = {
    "seed": "torch.manual_seed(7)",
    "net": NET,
    "wrap": "model = DDP(net)\ntorch.manual_seed(100 + rank)",
    "optimizer": "optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)",
    "loss": "loss = F.cross_entropy(model(x), y, label_smoothing=0.1 if epoch else 0.0)",
    "step": "optimizer.step()\nscheduler.step()\naverage.update_parameters(net)",
    "end": """
        with torch.no_grad():
            held_loss = F.cross_entropy(average.eval()(held_x), held_y)
        print(f"we have come to the end of a pass over /home/someone/data, and the held loss is {held_loss:.6f}")
    """,
}


def recipe(old="", new="", **parts):
    source = program(**{**RECIPE, **parts})
    assert old in source
    return source.replace(old, new)


@pytest.fixture(scope="module")
def pin(recipes):
    return recipes.pin(recipe(), name="whole.pin")


def test_it_holds_on_more_processes_and_threads_and_other_first_weights(recipes, pin):
    result = recipes.check(pin, recipe(seed="torch.set_num_threads(3)\ntorch.manual_seed(7)\ntorch.rand(5)"), n=2)
    assert_same(result)
    assert {row.status for row in result.coverage} == {"equal"}
    assert "other draws" in part(result, "parameters").extent


def test_a_sample_of_one_value_is_only_digested():
    summary = of_sample({"salary": 51234.5, "pair": torch.tensor([1.5, 2.5]), "row": torch.arange(8.0)})
    condensing.veil(report := Report(samples=[Sample(0, 1, summary)]), Secrets())
    assert sorted(map(len, report.samples[0].summary)) == [1, 1, 4]


def test_it_holds_no_sample_weight_text_or_folder(pin):
    content = lzma.decompress(pin.read_bytes().partition(b"\n")[2])
    assert pin.stat().st_size < 200_000
    assert b"held loss" in content
    assert not re.search(rb"diary|someone|a pass over|site-packages", content)
    assert str(pin.parent).encode() not in content
    samples = torch.randn(240, 6, generator=torch.Generator().manual_seed(1))
    torch.manual_seed(7)
    for value in [*samples[:20].flatten().tolist(), *torch.nn.Linear(6, 16).weight.flatten().tolist()]:
        assert not any(form in content for form in (struct.pack("<f", value), struct.pack(">d", value)))
        assert repr(value).encode() not in content


def changed(old, new, code, at, marks=thorough):
    return pytest.param(old, new, code, at, marks=marks, id=code)


@pytest.mark.parametrize(
    ("old", "new", "code", "at"),
    [
        changed("smoothing=0.1", "smoothing=0.11", "objective-mismatch", "cross_entropy", marks=()),
        changed("fn(0.9)", "fn(0.8)", "state-mismatch", "average"),
        changed("(held_x), held_y)", "(held_x[1:]), held_y[1:])", "evaluation-mismatch", "held"),
        changed("Dropout(0.2)", "Dropout(0.3)", "noise-mismatch", "Dropout"),
        changed("lr=0.01", "lr=0.01, eps=1e-4", "optimizer-mismatch", "AdamW"),
        changed("TensorDataset(X, Y)", "TensorDataset(X * 1.01, Y)", "input-mismatch", "loader"),
        changed("24 // world, 2", "24 // world, 3", "length-mismatch", "loader"),
        changed("lambda step: 1", "lambda step: 1 if step < 15 else 0.5", "learning-rate-changed", ""),
    ],
)
def test_a_change_to_each_part_is_named(recipes, pin, old, new, code, at):
    assert_names(recipes.check(pin, recipe(old, new)), code, at)


@thorough
def test_first_weights_of_another_scale_are_named_and_the_rest_proved(recipes, pin):
    result = recipes.check(pin, recipe("model = DDP", "net[0].weight.data *= 3\nmodel = DDP"))
    assert (set(alarms(result)), result.is_exhaustive) == ({"init-mismatch"}, True)


@thorough
def test_a_late_cause_is_given_its_first_step(recipes, pin):
    result = recipes.check(pin, recipe("smoothing=0.1", "smoothing=0.2"), n=2)
    assert assert_names(result, "objective-mismatch", "cross_entropy").evidence["step"] == 11


STREAM = """
    class Rows(IterableDataset):
        def __iter__(self):
            for shard in range(rank, 4, world):
                yield from zip(X[60 * shard : 60 * shard + 60], Y[60 * shard : 60 * shard + 60])
    dataset = Rows()
"""
STREAMED = {"dataset": STREAM, "loader": "loader = DataLoader(dataset, batch)", "epoch": "pass"}


@thorough
def test_a_streams_samples_are_found_among_the_candidates_own(recipes):
    pin = recipes.pin(program(**STREAMED))
    assert_same(recipes.check(pin, program(**STREAMED), n=2))
    other = recipes.check(pin, program(**STREAMED).replace("zip(X[", "zip((X + 0.01)["), n=2)
    assert alarms(other) == ["input-mismatch"]


@thorough
def test_mixup_is_proved_as_pinned_and_not_accused_in_other_batches(recipes):
    loss = """
        order = torch.randperm(len(x))
        out = model(0.7 * x + 0.3 * x[order])
        loss = 0.7 * F.cross_entropy(out, y) + 0.3 * F.cross_entropy(out, y[order])
    """
    result = recipes.check(recipes.pin(program(loss=loss)), program(loss=loss), n=2)
    assert (result.verdict, alarms(result)) == ("unproven", [])
    assert "divide the batch as the pinned run did" in part(result, "step").reason


@thorough
def test_another_forward_pass_is_named_in_other_batches(recipes, pin):
    assert alarms(recipes.check(pin, recipe("nn.Tanh()", "nn.Softsign()"), n=2)) == ["model-mismatch"]


@thorough
def test_a_random_buffer_that_is_drawn_otherwise_is_no_fault(recipes):
    loss = "loss = F.cross_entropy(model(x @ net.mixing), y, label_smoothing=0.1)"
    net = NET.replace("average =", "net.register_buffer('mixing', torch.randn(6, 6))\n    average =")
    pin = recipes.pin(recipe(net=net, loss=loss))
    result = recipes.check(pin, recipe(net=net, loss=loss, seed="torch.manual_seed(7)\ntorch.rand(5)"))
    assert (result.verdict, alarms(result)) == ("unproven", [])


@thorough
def test_a_mean_of_means_is_named_on_more_processes(recipes):
    loss = "loss = F.cross_entropy(model(x), y, weight=torch.tensor([1.0, 3.0, 9.0]))"
    assert_names(recipes.check(recipes.pin(program(loss=loss)), program(loss=loss), n=2), "loss-weighting", "weight=")


@thorough
def test_a_pin_of_two_processes_holds_on_one(recipes):
    assert_same(recipes.check(recipes.pin(recipe(), n=2), recipe()))


@thorough
def test_a_last_batch_that_is_padded(recipes):
    source = program(dataset="dataset = TensorDataset(X[:221], Y[:221])")
    assert_same(recipes.check(recipes.pin(source), source, n=2))


CONFIDENT = """
    out = model(x)
    is_sure = (out.softmax(1).amax(1) > SURE).detach()
    loss = (F.cross_entropy(out, y, reduction="none") * (1 - 0.9 * is_sure)).mean()
"""


@thorough
def test_what_only_a_trained_model_does_is_not_passed(recipes):
    def source(sure):
        net = "net = nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 3))"
        optimizer = "optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)"
        return program(net=net, optimizer=optimizer, loss=CONFIDENT.replace("SURE", sure))

    assert recipes.check(recipes.pin(source("0.99")), source("0.995")).verdict != "same"


@thorough
def test_a_limit_that_the_replay_never_reaches_is_not_passed(recipes):
    source = program(loss="loss = F.cross_entropy(model(x).clamp(-90.0, 90.0), y)")
    result = recipes.check(recipes.pin(source), source.replace("90.0", "60.0"), n=2)
    assert (result.verdict, alarms(result)) == ("unproven", [])
    assert "`clamp` gets -60, 60 here" in part(result, "schedule").reason


LONG = """
    X = torch.randn(9000, 6, generator=source)
    Y = (X[:, 0] > 0).long()
    dataset = Subset(TensorDataset(X, Y), range(1000, 9000))
"""


@thorough
def test_a_skimmed_subset_with_other_labels_beyond_the_replay(recipes):
    net = "net = nn.Sequential(*(nn.Linear(6, 6) for _ in range(12)), nn.Linear(6, 3))"
    loader = "loader = DataLoader(dataset, batch)"
    source = program(dataset=LONG, net=net, loader=loader, epoch="pass")
    result = recipes.check(recipes.pin(source), source.replace("dataset = ", "Y[4900:4905] = 2\ndataset = "))
    assert result.verdict == "unproven"
    assert "5 samples with other values" in part(result, "data").reason


@thorough
def test_a_long_run_of_a_deep_model_fits(recipes):
    net = """
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = [nn.TransformerEncoderLayer(16, 2, 32, 0.1, **options) for _ in range(24)]
        net = nn.Sequential(nn.Linear(6, 32), nn.Unflatten(1, (2, 16)), *blocks, nn.Flatten(), nn.Linear(32, 3))
    """
    dataset = "X = torch.randn(6000, 6, generator=source)\ndataset = TensorDataset(X, (X[:, 0] > 0).long())"
    optimizer = "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)"
    source = program(net=lines(net), dataset=dataset, optimizer=optimizer)
    pin = recipes.pin(source, train_seconds=10)
    assert pin.stat().st_size <= 200_000
    assert_same(recipes.check(pin, source, n=2))
    late = source.replace("model(x), y)", "model(x), y, label_smoothing=0.1 * epoch)")
    assert recipes.check(pin, late).verdict == "different"


def test_a_pin_of_format_1_still_proves_its_script(recipes):
    """`data/train.pin` was written by `samerun pin -o train.pin train.py`, and never changes."""
    data = Path(__file__).with_name("data")
    assert_same(recipes.check(Path(shutil.copy(data / "train.pin", recipes.folder)), (data / "train.py").read_text()))
