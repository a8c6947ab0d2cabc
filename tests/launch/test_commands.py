import shlex
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samerun._core.errors import SamerunError
from samerun._driver.launch import Command, expand, parse_command, script_command


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").touch()
    (tmp_path / "my train.py").touch()
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "expanded"),
    [
        ("{n} {32/n} {8*n} {seed}", "4 8 32 0"),
        ("{{n}} {{32/n}} {{seed}}", "{n} {32/n} {seed}"),
        ("${n} ${oc.env:HOME} ${seed}", "${n} ${oc.env:HOME} ${seed}"),
        ('{"a": {"b": {n}}}', '{"a": {"b": 4}}'),
        ("{} {name} {{x}} {n/2} {N}", "{} {name} {{x}} {n/2} {N}"),
    ],
)
def test_placeholders(text, expanded):
    assert expand(text, n=4, seed=0) == expanded


@pytest.mark.parametrize(
    ("text", "values", "cause"),
    [
        ("{30/n}", {"n": 4}, r"30 is not a multiple of 4.*\{32/n\}"),
        ("{n}", {"seed": 1}, r"\{n\} has no value.*\{\{n\}\}"),
        ("{seed}", {"n": 1}, r"\{seed\} has no value"),
        ("{8/n}", {"n": 0}, "at least 1"),
    ],
)
def test_bad_placeholders_name_the_cause(text, values, cause):
    with pytest.raises(SamerunError, match=cause):
        expand(text, **values)


def test_a_command_is_split_as_a_shell_would():
    command = parse_command("A='x y' B={n} sh 'my train.py' \\\n lr=1 '|' \"a > b\" $HOME", n=2)
    assert command == Command(("sh", "my train.py", "lr=1", "|", "a > b", "$HOME"), {"A": "x y", "B": "2"}, None)


def test_programs_fall_back_to_this_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert parse_command("python train.py").argv == (sys.executable, "train.py")
    assert parse_command("torchrun --standalone train.py").argv[0].endswith("/torchrun")


def test_script_commands():
    assert script_command(["train.py", "{32/n}"], 4) == Command((sys.executable, "train.py", "8"), {}, 4)
    assert script_command(["-m", "a.b", "{seed}"], 1, seed=3).argv == (sys.executable, "-m", "a.b", "3")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "names no program"),
        ("A=1", "names no program"),
        ("python 'train.py", "no closing quotation"),
        ("python -u gone.py", "'gone.py' does not exist"),
        ("torchrun --nproc-per-node 2 gone.py", "'gone.py' does not exist"),
        ("no-such-program train.py", "not on PATH"),
        ("train.py", "python train.py"),
        ("./train.py", "not executable"),
        ("cd data && python train.py", "no shell runs it"),
        ("python train.py > log", "no shell runs it"),
    ],
)
def test_bad_commands_name_the_cause(text, cause):
    with pytest.raises(SamerunError, match=cause):
        parse_command(text)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "Expected a script"),
        (["-m"], "Expected a script"),
        (["gone.py"], "does not exist"),
        (["data"], "is a folder"),
        (["python", "train.py"], "without 'python'"),
    ],
)
def test_bad_scripts_name_the_cause(args, cause):
    with pytest.raises(SamerunError, match=cause):
        script_command(args, 2)


words = st.text(st.sampled_from(list("ab '\"\\$|&;=#é\t")), max_size=6)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(words, max_size=4), words)
def test_a_printed_command_reads_back(arguments, value):
    command = Command(("sh", *arguments), {"A": value}, None)
    assert parse_command(str(command)) == command
    assert shlex.split(str(command))[2:] == arguments
