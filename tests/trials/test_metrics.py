import contextlib
import json
import math
import os
import random
from pathlib import Path

import pytest

from samerun._core.errors import SamerunError
from samerun._driver.trials.curves import align
from samerun._driver.trials.metrics import Metric, MetricMissing, Point
from samerun._driver.trials.metrics import printed as printed_module
from samerun._driver.trials.metrics.events import read_events
from samerun._driver.trials.outcome import Outcome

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
        ("accuracy", "loss/accuracy: 0.31/0.84", 0.84),
        ("loss", "loss/accuracy: 0.31/0.84\n", 0.31),
        ("loss", "loss / accuracy = 0.31 / 0.84", 0.31),
        ("val accuracy", "val loss/accuracy: 0,31/0,84", 0.84),
        ("val loss", "Epoch 3, train/val loss: 0.3/0.4", 0.4),
        ("Acc@5", "Acc@1/Acc@5: 76.1%/92.9%", 92.9),
        ("r", "P/R/F1 0.1/0.2/0.3", 0.2),
        ("test acc", "test loss, test acc: [0.31, 0.84]", 0.84),
        ("acc", "(loss, acc) = (0.31, 0.84)", 0.84),
        ("acc", "epoch|loss|acc: 3|0.31|0.84", 0.84),
        ("acc", "val/acc: 98/100", 0.98),
        ("correct/total", "correct/total: 98/100", 0.98),
        ("val_loss", "loss/val_loss: 0.3", 0.3),
        ("acc", "done, acc: [0.84]", 0.84),
        ("accuracy", "accuracy at 100 steps: 0.84", 0.84),
        ("accuracy", "Accuracy after 3 epochs is 84%", 84),
        ("accuracy", "accuracy at step 1,000 = 0.84", 0.84),
        ("accuracy", "an accuracy of 0.84 at step 100\nsaving accuracy at 100 steps", 0.84),
        ("accuracy", "accuracy is 84 and loss is 3", 84),
        ("reward", "reward 200, length: 50", 200),
        ("accuracy", "accuracy: 0,845", 0.845),
        ("accuracy", "Accuracy: 84,5\N{NO-BREAK SPACE}%", 84.5),
        ("loss", "loss: 0,98\nloss: 1,234", 1.234),
        ("loss", "loss: 1,234 acc: 0,5", 1.234),
        ("tokens", "loss: 0.5 tokens: 1,234", 1234),
        ("tokens", "tokens: 1,234,567", 1234567),
        ("acc", "acc: 0.5 -> 0.84", 0.84),
        ("acc", "acc: 0.84 ± 0.02 (845/1000)", 0.84),
        ("loss", "| loss 5.31 | 12.52 ms/batch | ppl 3", 5.31),
        ("loss", "loss 0.31 100/200 12:30:01", 0.31),
        ("acc", "acc: [0.1, 0.9]\nacc: 0.84", 0.84),
        ("acc", "Namespace(acc=None)\neval_acc: 0.84", 0.84),
        ("val acc", "{'acc': 0.8, 'split': 'val'}\n{'acc': 0.9, 'split': 'train'}", 0.8),
        ("val acc", "{'val': {'acc': 0.8}, 'train': {'acc': 0.9}}", 0.8),
        ("val acc", "acc (val): 0.8\nacc (train): 0.9", 0.8),
        ("test acc", "acc 0.8 on the test set\nacc 0.9 (train)", 0.8),
        ("acc", "acc: 0.5\n100%|##| 8/8 [00:01, 9it/s]acc: 0.84", 0.84),
        ("genauigkeit", "İ 100%|##| 1/1\nGenauigkeit: 0.84", 0.84),
        ("val_acc", "Epoch 1: 100%|##| 8/8 [00:01, 9it/s, val_acc=0.1]\rEpoch 2: 100%|##| 8/8 [val_acc=0.84]", 0.84),
    ],
)
def test_printed_forms(find, name, printed, value):
    assert find(name, printed)[0] == pytest.approx(value)


@pytest.mark.parametrize(
    ("printed", "message"),
    [
        ("{'acc': [0.5, 0.7, 0.84]}", "a history or one number for each class"),
        ("acc: tensor([0.5000, 0.8400])", "a list"),
        ("acc: [np.float64(0.5), np.float64(0.84)]", "a list"),
        ("{'acc': [0.5,\n 0.84]}", "a list"),
        ("acc: (0.5, 0.84)", "a list"),
        ("acc: 0.5\nacc: 0.84/0.91", "a fraction or several values"),
        ("val/acc: 0.84/0.91\n", "a fraction or several values"),
        ("wins/acc: 3/5", "a fraction or several values"),
        ("Epoch done, acc: 0.84, 0.91", "several numbers"),
        ("acc 0.84 0.91 loss 0.3 0.2", "several numbers"),
        ("| acc | 0.84 | 0.91 |", "several numbers"),
        ("acc: 1,2,3", "several numbers"),
        ("acc: 1.234,5", "several numbers"),
        ("acc: 1 234", "several numbers"),
        ("acc at 10: 0.5", "two numbers"),
        ("acc at 0.5 threshold: 0.7", "two numbers"),
        ("acc of 10 runs: 0.84", "two numbers"),
        ("acc 100 steps: 0.84", "two numbers"),
        ("acc: 950\nacc: 1.2k", "rounded to a multiple"),
        ("acc: 1,234", "a decimal mark or a thousands separator"),
    ],
)
def test_an_unclear_printed_form_is_named(find, printed, message):
    with pytest.raises(SamerunError, match=message):
        find("acc", printed)


def test_an_unclear_value_matters_only_if_it_could_be_taken(find):
    with pytest.raises(SamerunError, match="a list"):
        find("acc", "acc: [0.1, 0.9]\nacc: 0.84", take="best")
    assert find("loss", "acc: [0.1, 0.9] loss: 0.3")[0] == 0.3


@pytest.mark.parametrize("block", [150, 1 << 19])
def test_a_long_log_gives_every_value_and_a_thinned_curve_wherever_it_is_cut_into_blocks(find, monkeypatch, block):
    monkeypatch.setattr(printed_module, "_BLOCK", block)
    rng = random.Random(0)
    values = [round(rng.random(), rng.randint(1, 17)) for _ in range(2500)]
    lines = [
        f"epoch {i // 100}\n" * (i % 100 == 0) + f"step={i} train acc 0.1 | val acc {v}\n" for i, v in enumerate(values)
    ]
    for options in ({}, {"regex": r"step=(?P<step>\d+) .* (\S+)\n"}):
        mean, series = find("val acc", "".join(lines), take="mean", **options)
        assert (list(series.values), mean) == (values, pytest.approx(sum(values) / 2500))
        assert 500 <= len(series.points) <= 1001
        assert series.points[-1].step == 2499
        assert all(point.value == values[int(point.step)] for point in series.points)
        assert options or all(point.epoch == point.step // 100 for point in series.points)


def test_a_step_in_words_places_the_value(find):
    assert find("acc", "acc at 100 steps: 0.5\nacc at step 200: 0.6")[1].points == [Point(0.5, 100), Point(0.6, 200)]


def test_any_printed_text_is_read_or_refused_with_our_own_error(find):
    rng, read = random.Random(0), 0
    pieces = [
        *"///,,,:: =|[]()'%-.\n   ",
        "acc",
        "acc",
        "acc: ",
        "loss",
        "val",
        " at ",
        "0",
        "1",
        "0.5",
        "234",
        "nan",
        "e",
    ]
    for _ in range(400):
        with contextlib.suppress(SamerunError):
            read += isinstance(find("acc", "".join(rng.choices(pieces, k=12)))[0], float)
    assert read > 8


def test_which_value_is_taken(find):
    printed = "".join(f"epoch {i} loss {v} acc {v} size {v}\n" for i, v in enumerate([0.4, 0.1, 0.9, 0.6]))
    taken = [find(name, printed, take=take)[0] for name, take in [("acc", "last"), ("acc", "best"), ("loss", "best")]]
    assert taken == [0.6, 0.9, 0.1]
    assert (find("size", printed, take="min")[0], find("size", printed, take="mean")[0]) == (0.1, 0.5)
    with pytest.raises(SamerunError, match="--take max"):
        Metric("size", take="best")


def test_a_run_that_ends_in_nan_is_nan_whatever_came_before(find):
    assert math.isnan(find("loss", "loss 0.3 acc 0.9\nloss nan acc 0.1", take="best")[0])
    assert math.isnan(find("loss", "loss: 0.3\nloss: None")[0])
    assert math.isnan(find("loss", files={"a.jsonl": '{"loss": 0.3}\n{"loss": "N/A"}'})[0])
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
        ("a.json", '{"step":{"0":1,"1":2},"acc":{"0":0.5,"1":0.75}}'),
        ("a.json", '{"0":{"step":1,"acc":0.5},"1":{"step":2,"acc":0.75}}'),
        ("a.json", '{"columns":["step","acc"],"index":[0,1],"data":[[1,0.5],[2,0.75]]}'),
        ("a.jsonl", '{"step": 2, "name": "acc", "value": 0.75}\n{"step": 2, "name": "loss", "value": 9}\n'),
        ("a.jsonl", '{"step": 2, "acc": 0.75}\n{"step": 3, "acc": 0.9'),
        ("a.csv", "step,acc,loss\n2,0.75,0.1\n3,0.9"),
        ("a.csv", "step,acc\n1,0.5\n2,tensor(0.75)\n,\n"),
        ("a.csv", "step,note,file,acc\n1,first,a.pt,0.5\n2,best,b.pt,0.75\n"),
        ("a.tsv", "step\tacc\n1\t0.5\n2\t0.75\n".encode("utf-16")),
    ],
)
def test_files(find, file, content):
    assert find("acc", files={file: content})[1].points[-1][:2] == (0.75, 2)


@pytest.mark.parametrize(
    ("rows", "value"),
    [
        ("1,.5,.7,|2,.4,.8,|3,.3,,", math.nan),
        ("1,.5,.8,|2,,,", math.nan),
        ("1,.5,.7,|2,.4,,|3,.3,.7,|4,.3,.8,|5,.3,,", math.nan),
        ("1,.5,.8,|2,.4,,.9", math.nan),
        ("1,,.8,|2,,,", math.nan),
        # An evaluation in every second row: not yet due, overdue, and after the loss has become NaN too.
        ("1,.5,,|2,.4,.7,|3,.3,,|4,.3,.8,|5,.3,,", 0.8),
        ("1,.5,,|2,.4,.7,|3,.3,,|4,.3,.8,|5,.3,,|6,.3,,", math.nan),
        ("1,.5,,|2,.4,.7,|3,.3,,|4,.3,.8,|5,,,", math.nan),
        # As Lightning logs: training, validation and test each in rows of their own.
        ("1,,.7,|1,.5,,|2,,.8,|2,.4,,|2,,,.9", 0.8),
    ],
)
def test_an_empty_last_cell_is_nan_where_a_value_was_due(find, rows, value):
    table = "epoch,loss,acc,test_f1\n" + rows.replace("|", "\n") + "\n"
    assert find("acc", files={"a.csv": table})[0] == pytest.approx(value, nan_ok=True)


def test_empty_cells_in_other_tables(find):
    for table in ('acc\n0.5\n""\n', "loss,acc\n1,0.5\n,\n", ",acc\n0,0.5\n1,\n", "name,value\nacc,0.5\nacc,\n"):
        assert math.isnan(find("acc", files={"a.csv": table})[0]), table
    assert find("acc", files={"a.csv": "time,acc,f1\n1,0.5,\n2,0.8,\n3,,0.9\n"})[0] == 0.8
    assert math.isnan(find("val acc", files={"a.csv": "split,acc\nval,0.5\ntrain,0.6\nval,\ntrain,0.7\n"})[0])
    with pytest.raises(SamerunError, match="could be NaN or rows with no evaluation"):
        find("acc", files={"a.csv": "epoch,loss,acc\n1,.5,\n2,.4,.8\n3,.3,\n"})


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("a.csv", "epoch,split,acc\n1,val,0.7\n1,train,0.8\n2,val,0.75\n2,train,0.9\n", "val acc"),
        ("a.csv", "epoch,split,loss,acc\n1,train,n/a,0.9\n1,val,0.3,0.75\n2,train,0.2,0.9\n", "val acc"),
        ("a.csv", "epoch,split,note,acc\n1,train,first,0.9\n1,val,best,0.75\n", "val acc"),
        ("a.csv", "step,phase,metric,value\n2,Test,acc,0.75\n3,Train,acc,0.9\n", "test acc"),
        ("a.csv", "epoch,weights,acc\n1,ema,0.75\n1,raw,0.9\n", "ema acc"),
        ("a.csv", "dataset,acc\ncifar10,0.75\ncifar100,0.9\n", "cifar10 acc"),
        ("a.csv", "epoch,class,acc\n1,0,0.75\n1,1,0.9\n", "class 0 acc"),
        ("a.jsonl", '{"mode": "val", "acc": 0.75}\n{"mode": "train", "acc": 0.9}\n', "val acc"),
    ],
)
def test_rows_of_several_kinds_are_several_metrics(find, file, content, name):
    assert find(name, files={file: content})[0] == 0.75
    with pytest.raises(SamerunError, match="could be any of"):
        find("acc", files={file: content})


def test_a_last_record_that_is_no_number_is_not_passed_over(find):
    for last, message in (('"diverged"', "not a number"), ("[0.1, 0.9]", "a list of numbers in each record")):
        with pytest.raises(SamerunError, match=message):
            find("acc", files={"a.jsonl": f'{{"acc": [0.2, 0.3]}}\n{{"acc": {last}}}\n'})
    assert find("loss", files={"args.json": '{"loss": "mse"}', "a.json": '{"loss": 0.3}'})[0] == 0.3


def test_a_cut_off_line_is_told_and_a_broken_one_is_an_error(find):
    assert "Line 2 is cut off" in find("acc", files={"a.jsonl": '{"acc": 0.5}\n{"ac'})[1].note
    with pytest.raises(MetricMissing, match="line 2: this is not valid JSON"):
        find("acc", files={"a.jsonl": '{"acc": 0.5}\n{"ac\n{"acc": 0.6}\n'})


def test_what_macos_leaves_beside_a_file_is_not_read(find):
    files = {"._a.csv": b"\0\5\26\7\nacc\n9\n", "a.csv": "acc\n0.5\n"}
    assert find("acc", files=files)[0] == find("acc", files=files, file="*.csv")[0] == 0.5


def test_trainer_s_files_give_the_digits_that_it_does_not_print(find):
    printed = "{'eval_f1': '0.5', 'epoch': '1'}\n{'eval_f1': '0.8431', 'epoch': '2'}"
    history = [{"step": 10, "eval_f1": 0.5}, {"step": 20, "eval_f1": 0.843137}]
    whole, earlier = ({"c/trainer_state.json": json.dumps({"log_history": part})} for part in (history, history[:1]))
    assert (find("f1", printed, whole)[0], find("f1", printed, earlier)[0]) == (0.843137, 0.8431)
    assert find("f1", printed, {**earlier, "all_results.json": '{"eval_f1": 0.843137}'})[0] == 0.843137


def test_a_file_past_its_limit_is_refused_by_its_size(tmp_path):
    for name, megabytes in (("0.log", 2000), ("a.csv", 250), ("a.json", 50), ("events.out.tfevents.1", 2000)):
        (path := tmp_path / name).touch()
        os.truncate(path, (megabytes + 1) * 10**6)
        with pytest.raises(SamerunError, match=f"the limit is {megabytes:,} MB"):
            Metric("acc", file=None if name == "0.log" else name).find([path], {name: path})
        path.unlink()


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
