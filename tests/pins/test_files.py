"""A pin's file, and what is done with one that is not as it was written."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun
from samerun._agent.replay import folding
from samerun._core.errors import SamerunError
from samerun._driver.pins import file
from samerun._driver.pins.packing import packed, unpacked
from samerun.cli.app import dispatch

STORED = (Path(__file__).with_name("data") / "train.pin").read_bytes()

_LEAVES = st.none() | st.booleans() | st.integers(-5, 5) | st.integers(0, 2**63) | st.floats(allow_nan=False)
_PLAIN = st.recursive(
    _LEAVES, lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=40
)


@given(_PLAIN, st.integers(0, 6))
@settings(derandomize=True, deadline=None, database=None)
def test_packing_loses_nothing(value, repeats):
    content = [[value] * repeats, list(range(repeats, 40, 3))]
    assert repr(unpacked(packed(content))) == repr(content)


@pytest.mark.parametrize("size", [2, 3, 4, 9, 1000, folding.CHUNK + 5])
def test_two_sums_show_a_change_to_one_value_or_to_all(size):
    source = torch.Generator().manual_seed(size)
    values = torch.randn(size, generator=source, dtype=torch.float64)
    one = torch.zeros(size).index_fill(0, torch.randint(size, (1,), generator=source), 1.0)
    for change in (one, torch.ones(size), torch.randn(size, generator=source)):
        change = change * 1e-3 * values.norm() / change.norm()
        folds = [np.array(folding.fold_for_a_pin(side, 2, False)) for side in (values, values + change)]
        assert 0.02 < np.linalg.norm(folds[0] - folds[1]) / float(change.norm()) < 4


def refusal(tmp_path, content):
    (tmp_path / "recipe.pin").write_bytes(content)
    (tmp_path / "train.py").write_text("raise SystemExit('it must not be run')")
    with pytest.raises(SamerunError) as error:
        samerun.check(tmp_path / "train.py", against=tmp_path / "recipe.pin")
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is not a samerun pin"),
        (b"import torch\n", "is not a samerun pin"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (STORED.replace(b"format 1", b"format 2", 1), "pin format 2, and this samerun reads up to format 1"),
        (STORED[: len(STORED) // 2], "is damaged"),
        (STORED.replace(b"\n", b"\r\n"), "is damaged"),
        (STORED + STORED, "is damaged"),
        (file.encode({"record": [], "max_samples": 1}), "is damaged"),
        (file.encode([1, 2]), "is damaged"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_whole_pin(tmp_path, content, cause):
    assert cause in refusal(tmp_path, content)


def test_any_changed_byte_is_noticed(tmp_path):
    for place in random.Random(0).sample(range(len(STORED)), 20):
        refusal(tmp_path, STORED[:place] + bytes([STORED[place] ^ 4]) + STORED[place + 1 :])


def test_an_editors_last_new_line_does_no_harm():
    assert file.decode(STORED + b"\n", Path()) == file.decode(STORED, Path())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("pin -o train.py train.py", "exists, and is not a pin"),
        ("pin -o missing/recipe.pin train.py", "there is no folder"),
        ("pin -o recipe.pin", "nothing to run"),
        ("pin --no-replay -o recipe.pin train.py", "--no-replay"),
        ("check --against other.pin train.py", "There is no pin other.pin"),
        ("check --against recipe.pin --fix train.py", "a pin cannot be run again"),
        ("check --against recipe.pin --reference x --candidate y", "the pin is the reference"),
        ("check --against recipe.pin --reference-rev main train.py", "takes no revision"),
        ("pin -o recipe.pin train.py", "it was run"),
    ],
)
def test_a_slip_costs_no_file(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    files = {"train.py": b"raise SystemExit('it was run')", "recipe.pin": STORED}
    for name, content in files.items():
        Path(name).write_bytes(content)
    with pytest.raises(SamerunError, match=cause):
        dispatch(arguments.split())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
