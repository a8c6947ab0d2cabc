import io
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from report.results import different, same, saying, unproven

from samerun._core.errors import SamerunError
from samerun._driver.settings import Settings
from samerun.cli import main
from samerun.cli.output import Output
from samerun.cli.progress import ProgressDisplay


def test_exit_codes():
    results = (same(), unproven(), different("train.py"))
    assert [Output().deliver(result, Settings()) for result in results] == [0, 1, 1]
    assert [Output().deliver(result, Settings(require_proof=False)) for result in results] == [0, 0, 1]


@pytest.mark.parametrize("rest", ["-n 2 missing.py", "--no-such-flag", "-n 2 --timeout -1 train.py"])
def test_a_run_without_a_verdict_leaves_no_earlier_report(project, rest):
    (project / "link.html").symlink_to("out.html")
    Output(project / "out.json", project / "link.html").deliver(same(), Settings())
    assert main(["check", "--json=out.json", "--help"]) == 0
    assert main(["check", "-n", "2", "missing.py", "--json", "out.json"]) == 2
    assert {path.name for path in project.glob("out.*")} == {"out.json", "out.html"}
    assert main(["check", "--json=out.json", "--html", "link.html", *rest.split()]) == 2
    assert not list(project.glob("out.*"))


def test_a_report_sent_to_a_descriptor_is_added_to_its_log(project):
    with (project / "log").open("a") as log:
        output = Output(json=Path(f"/dev/fd/{log.fileno()}"))
        for _ in range(2):
            assert main(["check", "--json", str(output.json)]) == 2
            output.require_writable()
            output.deliver(same(), Settings())
    assert (project / "log").read_text().count('"verdict": "same"') == 2


@pytest.mark.parametrize("format", ["terminal", "markdown", "github"])
@pytest.mark.parametrize("lead", ["\n", "\n  ", "\r", " " + "x" * 120 + " "])
def test_no_text_gives_a_command_to_the_ci_runner(capsys, format, lead):
    text = f"a{lead}::error::planted ##[error]planted"
    Output(json=Path("out.json"), format=format).deliver(saying(text, "train.py"), Settings())
    main(["check", "-n", "2", text])
    printed = "".join([*capsys.readouterr(), Path("out.json").read_text(), str(SamerunError(text))])
    assert "planted" in printed
    assert not re.search(r"^\s*::error::|##\[", printed.replace("\r", "\n"), re.MULTILINE)
    assert json.loads(Path("out.json").read_text())["findings"][0]["message"] == text


def test_both_files_are_written(project, capsys):
    output = Output(project / "out.json", project / "out.html", "markdown")
    output.json.touch()
    output.require_writable()
    assert not output.html.exists()
    output.deliver(same(), Settings())
    assert json.loads(output.json.read_text())["verdict"] == "same"
    assert "<title>samerun: same</title>" in output.html.read_text()
    assert capsys.readouterr().out.startswith("## samerun: same\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_does_not_lose_the_report(capsys):
    with pytest.raises(SamerunError, match="cannot write /dev/full"):
        Output(json=Path("/dev/full")).deliver(same(), Settings())
    assert "\nsame: " in capsys.readouterr().out


def test_with_diff_only_the_patch_is_on_standard_output(capsysbinary):
    result = replace(different("train.py"), patch="-a\r\n+\udce9\r\n")
    assert Output().deliver(result, Settings(diff=True)) == 1
    output, error = capsysbinary.readouterr()
    assert output == b"-a\r\n+\xe9\r\n"
    assert b"error[shared-noise]" in error


def test_progress_in_a_pipe_is_a_line_per_stage_and_a_sign_of_life():
    stream, now = io.StringIO(), 0
    with ProgressDisplay(stream, clock=lambda: now) as progress:
        for now in range(40):
            progress(f"reference: {now * 100:,} samples", now / 40)
            progress(f"candidate: {now * 100:,} samples", None)
    assert stream.getvalue().splitlines() == [
        "samerun: reference: 0 samples",
        "samerun: candidate: 0 samples",
        "samerun: reference: 3,000 samples (75%)",
    ]


def test_progress_on_a_terminal_is_erased(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    stream = Terminal()
    with ProgressDisplay(stream) as progress:
        progress("[red]first", 0.5)
        progress.clear()
        progress("second\x07", None)
    shown = stream.getvalue()
    assert "[red]first" in shown
    assert "second\\x07" in shown
    assert re.search(r"\x1b\[\?25h.*\x1b\[2K$", shown)
