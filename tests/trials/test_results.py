import codecs
import os
import random
from pathlib import Path

import pytest

from samerun._core.errors import SamerunError
from samerun._driver.trials.results import read_results

CLEAN = "setup,seed,accuracy\nreference,1,0.81\nreference,2,0.85\ncandidate,1,0.79\ncandidate,2,0.8\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def run(content, *arguments, name="runs.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_results(tmp_path / name, *(arguments or ["accuracy"]))

    return run


def values(results):
    return [(a.value, b.value) for a, b in results.pairs]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        EUROPEAN,
        "sep=;\r\n" + EUROPEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("Résultats, seed par seed\n\n" + EUROPEAN).encode("cp1252"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("reference,2", "Reference\N{NO-BREAK SPACE},2.0"),
        CLEAN + "Total,6,3.25\n",
        CLEAN.replace("reference", "mean").replace("candidate", "sum"),
        EUROPEAN.replace(";2;", ";2.345;", 1).replace(";2;", ";2345;"),
        CLEAN + "setup,seed,accuracy\nMean,,0.8125\nexported on Monday\n",
        "".join(f"| {line.replace(',', ' | ')} |\n" for line in CLEAN.replace("y\n", "y\n---,---,--:\n").splitlines()),
        'seed,Accuracy,setup\n2,"0,8",candidate\n1,"0,79",candidate\n1,"0,81",reference\n2,"0,85",reference\n',
    ],
)
def test_tables_as_people_save_them(read, content):
    assert values(read(content)) == [(0.81, 0.79), (0.85, 0.8)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "It is empty"),
        ("run,accuracy\n1,0.8\n", "no header row with the columns setup and seed"),
        (CLEAN.replace("accuracy", "f1"), "no column `accuracy`. It has `setup`, `seed`, `f1`"),
        (CLEAN.replace("accuracy", "val_accuracy,test_accuracy"), "could be any of"),
        (CLEAN.replace(".", ","), "line 2: 4 values under 3 headings. A decimal comma"),
        (EUROPEAN.replace("0,85", "0.85"), "line 2 and '0.85' on line 3 have different decimal marks"),
        ("setup;seed;accuracy\na;1;1,234\nb;1;1,250\n", "line 2: '1,234' could have a decimal mark or a thousands"),
        (CLEAN.replace("0.85", "85%"), "mix % with no %"),
        (CLEAN.replace("0.85", "0.85 or so"), "line 3: '0.85 or so' is not a number"),
        (CLEAN + "reference,2,0.9\n", "line 6: 'reference' with seed 2 is also on line 3"),
        (CLEAN.replace("candidate,2", "candidat,2"), "two setups are needed"),
        (CLEAN.replace("candidate,2", ",2"), "line 5: the setup is blank"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_what_is_unclear_is_named(read, content, message):
    with pytest.raises(SamerunError) as caught:
        read(content)
    assert message in str(caught.value)


def test_another_cell_settles_the_decimal_mark(read):
    assert values(read("setup;seed;accuracy\na;1;1,234\nb;1;0,5\n")) == [(1.234, 0.5)]
    assert values(read("setup;seed;accuracy\na;1;1.234\nb;1;1.000,5\n")) == [(1234, 1000.5)]


def test_setups_with_other_names(read):
    table = CLEAN.replace("reference", "1 GPU").replace("candidate", "8 GPUs")
    assert "`1 GPU` comes first" in read(table).notes[0]
    assert read(table, None, "8 gpus").names == ("8 GPUs", "1 GPU")
    assert values(read(table + "TPU,1,0.1\n", None, "1 GPU", "TPU")) == [(0.81, 0.1)]


def test_failed_and_unpaired_runs_are_reported(read):
    results = read(CLEAN + "reference,3,NaN\ncandidate,3,crashed\nreference,4,\ncandidate,5,0.7\ncandidate,6,0.6\n")
    assert [(a.status, b.status) for a, b in results.pairs[2:]] == [("nan", "crashed"), ("no-metric", "ok")]
    assert "different seeds" in results.notes[0]
    assert results.notes[1].endswith("left out: 6.")


def test_json_lines(read):
    lines = '{"setup": "ref", "seed": 1, "accuracy": 0.5}\n{"setup": "new", "seed": 1, "accuracy": null}\n'
    assert values(read(lines, name="runs.jsonl")) == [(0.5, None)]


@pytest.mark.parametrize(
    "content",
    [
        '{"setup":{"0":"ref","1":"new"},"seed":{"0":1,"1":1},"accuracy":{"0":0.5,"1":0.6}}',
        '{"0":{"setup":"ref","seed":1,"accuracy":0.5},"1":{"setup":"new","seed":1,"accuracy":0.6}}',
        '{"columns":["setup","seed","accuracy"],"index":[0,1],"data":[["ref",1,0.5],["new",1,0.6]]}',
        '{"schema":{},"data":[{"setup":"ref","seed":1,"accuracy":0.5},{"setup":"new","seed":1,"accuracy":0.6}]}',
        '{"setup":["ref","new"],"seed":[1,1],"accuracy":[0.5,0.6]}',
    ],
)
def test_json_as_pandas_writes_it(read, content):
    assert values(read(content, name="runs.json")) == [(0.5, 0.6)]


def test_a_cut_off_last_line_is_left_out_and_told(read):
    lines = '{"setup": "ref", "seed": 1, "accuracy": 0.5}\n{"setup": "new", "seed": 1, "accuracy": 0.6}\n{"setup": "n'
    assert read(lines, name="runs.jsonl").notes == ["Line 3 is cut off, and was left out."]
    assert read(CLEAN + "candidate,1").notes == ["Line 6 is cut off, and was left out."]
    assert read(CLEAN.rstrip()).notes == []


def test_a_split_is_chosen_by_the_metric_s_name(read):
    table = "setup,seed,split,accuracy\nref,1,train,0.9\nref,1,val,0.5\nnew,1,train,0.9\nnew,1,val,0.6\n"
    assert values(read(table, "val_accuracy")) == [(0.5, 0.6)]
    with pytest.raises(SamerunError, match='--metric "val accuracy"'):
        read(table)


def test_a_table_past_its_limits_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr("samerun._driver.trials.results._MOST_ROWS", 1000)
    (huge := tmp_path / "huge.csv").write_text(CLEAN)
    os.truncate(huge, 1_100_000_000)
    with pytest.raises(SamerunError, match="has 1,100 MB, and the limit is 50 MB"):
        read_results(huge, None)
    huge.unlink()
    with pytest.raises(SamerunError, match="more than 1,000 rows"):
        read(CLEAN + "a,1,1\n" * 1000)
    with pytest.raises(SamerunError, match=r"macOS notes about runs\.csv"):
        read(b"\0\5\26\7", name="._runs.csv")


def test_a_candidate_that_always_crashed_fails_and_no_verdict_leaves_no_report(trials):
    rows = [f"reference,{seed},0.8{seed}\ncandidate,{seed},crashed" for seed in range(10)]
    Path("runs.csv").write_text("\n".join(["setup,seed,accuracy", *rows]))
    done = trials("--results", "runs.csv", "--margin", 1, "--html", "page.html")
    assert (done.code, done.json["verdict"], Path("page.html").exists()) == (1, "undecided", True)
    assert trials("--results", "runs.csv", "--no-require-proof").code == 0
    done = trials("--results", "runs.csv", "--metric", "f1", "--html", "page.html")
    assert (done.code, done.json, Path("page.html").exists()) == (2, False, False)


def test_a_damaged_table_is_read_or_refused_with_our_own_error(read):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        content = bytearray(CLEAN.encode())
        for _ in range(3):
            content[rng.randrange(len(content))] = rng.choice(b'\0\n\r",;.%- \xff9')
        try:
            assert read(bytes(content)).pairs
        except SamerunError:
            refused += 1
    assert 0 < refused < 300


def test_the_command(trials):
    rows = [f"{s},{i},{80 + i + gap + i * gap % 3 / 10}%" for s, gap in (("ref", 0), ("new", -4)) for i in range(6)]
    Path("runs.csv").write_text("\n".join(["setup,seed,accuracy", *rows]))
    done = trials("--results", "runs.csv")
    assert (done.code, done.json["verdict"], done.json["runs"]) == (1, "different", 6)
    assert "3.9 points lower" in done.out
    assert trials("--results", "runs.csv", "--margin", 5).json["verdict"] == "equivalent"
    assert "does not go with --take" in trials("--results", "runs.csv", "--take", "best").err
    assert "is not a report" in trials("--results", "runs.csv", "--html", "runs.csv").err
