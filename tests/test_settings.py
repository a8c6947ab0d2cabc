import codecs
from dataclasses import fields

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samerun._core.errors import SamerunError
from samerun._driver.settings import Settings, load_settings

EVERYTHING = """\
max-samples = 0
train-seconds = 5
skim-seconds = 0
max-processes = 4
timeout = 2.5
time-limit = 60
try-fixes = false
replay = false
replay_steps = 5
require-proof = false
fix = true
precision = "bf16"
compiled = false
templates = ["conf/a.yaml"]
scratch = "/fast"
diff = true
repro = "repro.py"
resume-at = 10
keep = "records"
shrink = true
"""


def test_the_file_sets_everything_with_paths_from_its_own_folder(tmp_path):
    (tmp_path / "samerun.toml").write_text(EVERYTHING)
    below = tmp_path / "a" / "b"
    below.mkdir(parents=True)
    loaded = load_settings(below)
    assert [field.name for field in fields(Settings) if getattr(loaded, field.name) == field.default] == ["accept"]
    assert (loaded.max_samples, loaded.timeout, loaded.replay_steps, loaded.resume_at) == (0, 2.5, 5, 10)
    assert (loaded.templates, str(loaded.scratch)) == ((tmp_path / "conf/a.yaml",), "/fast")

    flagged = load_settings(below, replay=True, fix=False, keep="here", timeout=None)
    assert (flagged.replay, flagged.fix, flagged.keep, flagged.timeout) == (True, False, below / "here", 2.5)


def test_the_nearest_file_that_has_settings_is_the_only_one_read(tmp_path):
    inner = tmp_path / "inner"
    inner.mkdir()
    (tmp_path / "pyproject.toml").write_text("[tool.samerun]\ntimeout = 1\nfix = true\n")
    for other in ("[tool.ruff]\n", "broken = [", '[project]\ndependencies = ["samerun"]\n'):
        (inner / "pyproject.toml").write_text(other)
        assert load_settings(inner) == Settings(timeout=1, fix=True)
    (inner / "pyproject.toml").write_text("[tool.samerun]\ntimeout = 2\n")
    assert load_settings(inner) == Settings(timeout=2)
    (inner / "samerun.toml").write_text("")
    assert load_settings(inner) == Settings()


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + b"timeout = 7\r\nfix = true\r\n",
        "timeout = 7\r\nfix = true".encode("utf-16"),
        "# réglages\ntimeout = 7\nfix = true".encode("cp1252"),
        b"[tool.samerun]\ntimeout = 7\nfix = true",
        b"[samerun]\ntimeout = 7\nfix = true",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "samerun.toml").write_bytes(content)
    assert load_settings(tmp_path) == Settings(timeout=7, fix=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_path_keeps_its_accents(tmp_path, encoding):
    (tmp_path / "samerun.toml").write_text('keep = "données"', encoding=encoding)
    assert load_settings(tmp_path).keep == tmp_path / "données"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-sample = 3", "Did you mean `max-samples`?"),
        ("zzz = 3", "The settings are: accept, max-samples"),
        ('replay = "false"', "`replay` must be true or false, without quotes, not 'false'"),
        ("max-samples = true", "a whole number, 0 or more"),
        ("replay-steps = 0", "a whole number, 1 or more"),
        ("timeout = nan", "a number of seconds above 0"),
        ('precision = "fp8"', "one of bf16, tf32, tpu"),
        ('accept = "shared-noise"', 'a list such as ["shared-noise"]'),
        ("max-samples = 1\nmax_samples = 2", "set twice"),
        ("\ntimeout: 3", "line 2"),
    ],
)
def test_mistakes_are_named_with_their_file(tmp_path, text, message):
    (tmp_path / "samerun.toml").write_bytes(text.encode("cp1252"))
    with pytest.raises(SamerunError) as error:
        load_settings(tmp_path)
    assert message in str(error.value)
    assert str(tmp_path / "samerun.toml") in str(error.value)


def test_a_bad_flag_is_named_as_a_flag(tmp_path):
    with pytest.raises(SamerunError, match="--max-samples must be a whole number, 0 or more, not -1"):
        load_settings(tmp_path, max_samples=-1)


def test_only_known_codes_are_accepted(tmp_path):
    (tmp_path / "samerun.toml").write_text('accept = ["shared-noise"]')
    assert load_settings(tmp_path).accept == ("shared-noise",)
    assert load_settings(tmp_path, accept=["repeated-order"]).accept == ("repeated-order",)
    with pytest.raises(SamerunError, match=r"'Shared_Noise' is not a finding code\. Did you mean `shared-noise`"):
        load_settings(tmp_path, accept=["Shared_Noise"])


VALUES = ["0", "-1", "1e400", "true", '""', '"~nobody-here/x"', '"a\\u0000"', "[]", "[1]", "[[]]", "{}", "1979-05-27"]


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([*(field.name for field in fields(Settings)), "tool", "tool.samerun"]), st.sampled_from(VALUES))
def test_any_value_gives_settings_or_a_clear_error(tmp_path, key, value):
    (tmp_path / "samerun.toml").write_text(f"{key} = {value}")
    try:
        assert isinstance(load_settings(tmp_path), Settings)
    except SamerunError as error:
        assert "samerun.toml" in str(error)
