import json
import math
import random
from pathlib import Path

import pytest

from samerun.errors import SamerunError
from samerun.trials.curves import align
from samerun.trials.metrics import Metric, MetricMissing, Point
from samerun.trials.metrics.events import read_events
from samerun.trials.outcome import Outcome

# Written by torch.utils.tensorboard.SummaryWriter, with a text and a histogram among its scalars.
EVENTS = (Path(__file__).parent / "data" / "events.out.tfevents.0").read_bytes()


@pytest.fixture
def find(tmp_path):
    def run(name, printed="", files=None, **options):
        (tmp_path / "0.log").write_bytes(printed.encode())
        paths = {name: tmp_path / name for name in files or {}}
        for file, path in paths.items():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(files[file] if isinstance(files[file], bytes) else files[file].encode())
        metric = Metric(name, **options)
        series, _ = metric.find([tmp_path / "0.log"], paths)
        return metric.value(series), series

    return run


@pytest.mark.parametrize(
    ("name", "printed", "value"),
    [
        ("accuracy", "accuracy: 0.84", 0.84),
        ("eval_f1", "step=3 eval_f1=0.9, lr=1e-3", 0.9),
        ("f1", "eval_f1=0.9 f1_threshold=0.5", 0.9),
        ("accuracy", "epoch 2: {'accuracy': 0.84, 'f1': 0.9}", 0.84),
        ("eval_loss", "{'eval_loss': '0.53', 'eval_runtime': '1.2', 'epoch': '1'}", 0.53),
        ("loss", "{'loss': 0.2}\n{'eval_loss': 0.5}", 0.2),
        ("accuracy", "Accuracy: 84.5 %", 84.5),
        ("accuracy", "Accuracy (%): 84.5", 84.5),
        ("accuracy", "epoch 3/10: dev accuracy 0.840", 0.84),
        ("accuracy", "The final accuracy is 0.84.", 0.84),
        ("accuracy", "Test set: Average loss: 0.03, Accuracy: 9876/10000 (99%)", 0.9876),
        ("val acc", "train loss 0.3 acc 0.9 | val loss 0.4 acc 0.8", 0.8),
        ("acc", "acc: tensor(0.8400, device='cuda:0')", 0.84),
        ("acc", "{'acc': np.float64(0.84)}", 0.84),
        ("test_acc", "│     test_acc      │    0.84     │", 0.84),
        ("Acc@1", " * Acc@1 76.130 Acc@5 92.862", 76.13),
        ("val/loss", "2026-01-02 10:11:12,345 INFO \x1b[1mval/loss\x1b[0m = 2.5E-3\r\n", 0.0025),
        ("reward", "mean reward -1,234.5", -1234.5),
        ("reward", "reward=-12,steps=300", -12),
        ("val_acc", "Epoch 1: 100%|##| 8/8 [00:01, 9it/s, val_acc=0.1]\rEpoch 2: 100%|##| 8/8 [val_acc=0.84]", 0.84),
    ],
)
def test_printed_forms(find, name, printed, value):
    assert find(name, printed)[0] == pytest.approx(value)


def test_which_value_is_taken(find):
    printed = "".join(f"epoch {i} loss {v} acc {v} size {v}\n" for i, v in enumerate([0.4, 0.1, 0.9, 0.6]))
    taken = [find(name, printed, take=take)[0] for name, take in [("acc", "last"), ("acc", "best"), ("loss", "best")]]
    assert taken == [0.6, 0.9, 0.1]
    assert (find("size", printed, take="min")[0], find("size", printed, take="mean")[0]) == (0.1, 0.5)
    with pytest.raises(SamerunError, match="--take max"):
        Metric("size", take="best")


def test_a_run_that_ends_in_nan_is_nan_whatever_came_before(find):
    assert math.isnan(find("loss", "loss 0.3 acc 0.9\nloss nan acc 0.1", take="best")[0])
    assert math.isnan(find("loss", files={"a.jsonl": '{"loss": 0.3}\n{"loss": null}'})[0])
    assert find("loss", "loss inf\nloss 0.3\nloss information 7", take="max")[0] == 0.3


def test_a_missing_or_ambiguous_name_lists_what_there_is(find):
    with pytest.raises(MetricMissing, match="These did: `loss`, `eval_acc`, `bleu`"):
        find("accuracy", "epoch 1 loss=0.3 eval_acc=0.8", {"r.json": '{"bleu": 3}'})
    with pytest.raises(SamerunError, match="any of `train acc`, `val acc`"):
        find("acc", "train loss 0.3 acc 0.9 | val loss 0.4 acc 0.8")
    with pytest.raises(SamerunError, match="--metric-file"):
        find("acc", files={"a.json": '{"acc": 0.5}', "b.json": '{"acc": 0.6}'})
    with pytest.raises(MetricMissing, match=r"a\.json, line 2"):
        find("acc", files={"a.json": '{"acc":\n oops}'})


def test_a_regex_reads_unlabelled_columns(find):
    table = "step loss acc\n10 0.9 0.5\n20 0.7 0.6\n"
    assert find("x", table, regex=r"^\S+ \S+ (\S+)$")[0] == 0.6
    assert find("x", table, regex=r"^(?P<step>\d+) (\S+)")[1].points == [Point(0.9, 10), Point(0.7, 20)]
    with pytest.raises(SamerunError, match="not a number"):
        find("x", table, regex="(loss)")
    with pytest.raises(SamerunError, match="not a valid pattern"):
        Metric("x", regex="(")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.json", '{"eval": {"step": 2, "acc": 0.75}, "args": {"name": "x"}}'),
        ("a.json", '{"acc": [0.5, 0.75], "step": [1, 2]}'),
        ("a.json", '[{"step": 1, "acc": 0.5}, {"step": 2, "acc": 0.75}]'),
        ("a.jsonl", '\ufeff{"step": 1, "acc": 0.5}\r\n\r\n{"step": 2, "acc": "0.75"}\r\n{"step": 3, "lr": 1}'),
        ("a.csv", "epoch,step,loss,acc\n0,1,,0.5\n0,2,,0.75\n0,3,0.1,\n"),
        ("a.csv", "\ufeffMy acc\n\nStep;ACC\n1;0,5\n;\n2;0,75\nMean;0,625\n"),
        ("a.csv", "step,metric,value\n2,acc,0.75\n2,loss,9\n"),
        ("a.tsv", "step\tacc\n1\t0.5\n2\t0.75\n".encode("utf-16")),
    ],
)
def test_files(find, file, content):
    assert find("acc", files={file: content})[1].points[-1][:2] == (0.75, 2)


def test_trainer_state_comes_from_the_longest_history_and_not_from_its_settings(find):
    def state(steps):
        history = [{"epoch": step / 100, "step": step, "eval_f1": step / 1000} for step in steps]
        return json.dumps({"best_f1": 9, "log_history": [*history, {"train_runtime": 3}]})

    files = {
        "checkpoint-1000/trainer_state.json": state([500, 1000]),
        "checkpoint-500/trainer_state.json": state([500]),
    }
    assert find("f1", files=files)[1].points == [Point(0.5, 500, 5), Point(1, 1000, 10)]


def test_tensorboard_events(find):
    files = {"logs/events.out.tfevents.1": EVENTS}
    assert find("acc", files=files)[1].points == [Point(0.5, 0, 0), Point(0.875, 100, 1), Point(0.75, 200, 2)]
    assert [find(name, files=files)[0] for name in ("new", "double", "zero")] == [0.375, 0.1, 0]


def test_damaged_events_are_read_as_far_as_they_go():
    def values(content):
        return [record["val/acc"] for record in read_events(content) if "val/acc" in record]

    rng = random.Random(0)
    for size in range(0, len(EVENTS), 7):
        cut = values(EVENTS[:size])
        assert cut == [0.5, 0.875, 0.75][: len(cut)]
        assert len(values(EVENTS[:size] + rng.randbytes(3) + EVENTS[size + 3 :])) <= 3


def test_a_file_beats_a_progress_bar_and_a_full_name_beats_an_ending(find):
    assert find("acc", "50%|#| acc=0.8", {"a.json": '{"acc": 0.8123}'})[0] == 0.8123
    assert find("acc", "train_acc=0.9", {"a.json": '{"acc": 0.8}'})[0] == 0.8


def test_curves_are_never_compared_by_step():
    def curves(first, second, **options):
        return align([(Outcome(1, "ok", curve=first), Outcome(1, "ok", curve=second))], **options)

    small, large = (Point(1, 40), Point(2, 80)), (Point(1, 10), Point(2, 20))
    for options, axis, last in (({}, "share of the run", 1), ({"samples_per_step": (8, 32)}, "samples seen", 640)):
        drawn = curves(small, large, **options)
        assert (drawn.axis, drawn.sides[0], drawn.sides[1][0][-1]) == (axis, drawn.sides[1], (last, 2))
    by_epoch, by_samples = (Point(1, 5, 1), Point(2, 9, 2)), (Point(1, samples=64), Point(2, samples=128))
    assert (curves(by_epoch, by_epoch).axis, curves(by_samples, by_samples).axis) == ("epochs", "samples seen")
