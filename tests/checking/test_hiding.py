"""No secret reaches any format of a result, or an error."""

import random
import shlex
import string
from dataclasses import replace

import pytest
from programs import program
from report.results import different, saying
from verdicts import assert_names

from samerun._core.errors import SamerunError
from samerun._core.findings import Location
from samerun._core.operators import SIGNATURE
from samerun._core.secrets import Secrets
from samerun._driver.api import Report
from samerun._driver.checking.redaction import without_secrets
from samerun._driver.records.reader import read_run
from samerun._driver.report.github import to_github
from samerun._driver.report.markdown import to_markdown

FORMS = ["--hf_token {}", "--api-key={}", "wandb.key={}", "HF_TOKEN={}", "--db https://me:{}@example.org/a"]


def every_format(result):
    report = Report(**vars(result))
    return "".join([repr(report), report.to_json(), report.to_html(), to_markdown(report), to_github(report)])


def test_no_format_shows_a_secret_from_any_field_or_source_line(tmp_path):
    draw, script = random.Random(0), tmp_path / "train.py"
    for form in FORMS * 2:
        typed, written = ("".join(draw.choices(string.ascii_letters, k=10)) for _ in range(2))
        command = f"python train.py {form.format(typed)} --max_tokens 512"
        line = f'x = load("é", token="{written}")'
        script.write_text(line, encoding="utf-8")
        result = saying(f"{command} was refused: {typed}", script)
        place = Location(str(script), 1, *sorted(draw.sample(range(len(line)), 2)))
        result = replace(result, findings=(replace(result.findings[0], location=place),))
        shown = every_format(without_secrets(result, Secrets([command])))
        assert "--max_tokens 512" in shown
        assert not any(secret[start : start + 5] in shown for secret in (typed, written) for start in (0, 5))


def test_a_result_without_secrets_is_unchanged_and_a_patch_still_applies():
    result = replace(different("train.py"), patch=' login(token="swordfish")\n')
    assert without_secrets(result, Secrets([shlex.join(["--password", "shared"])])).findings[0].code == "shared-noise"
    assert without_secrets(result, Secrets()) == result


def test_a_check_keeps_them_from_its_result_and_its_records(check_script, tmp_path):
    source = program(epoch="pass").replace("in loader:", 'in loader:  # token="swordfish"')
    result = check_script(source, "--hf_token", "hunter2", replay=False, keep=tmp_path / "kept")
    assert_names(result, "repeated-order", at="swordfish")
    shown = every_format(result) + repr(read_run(tmp_path / "kept/candidate").first.process)
    assert "--hf_token ***" in shown
    assert "hunter2" not in shown and "swordfish" not in shown


def test_an_error_keeps_them_from_the_log_that_it_quotes(check_script, tmp_path):
    (tmp_path / "repro.py").write_text(f"# {SIGNATURE}\n")
    source = "import sys\nraise ValueError('refused ' + sys.argv[2], dict(password='swordfish'))"
    with pytest.raises(SamerunError, match=r"refused \*\*\*") as error:
        check_script(source, "--api-key", "hunter2", repro=tmp_path / "repro.py")
    assert "hunter2" not in str(error.value) and "swordfish" not in str(error.value)
    assert not (tmp_path / "repro.py").exists()
