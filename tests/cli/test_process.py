"""What only a real process shows: imports, signals, closed pipes and exit codes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import samerun
from samerun.cli import main

# Commands added the way the real ones are.
DRIVER = """
import sys, time
from report.results import saying
from samerun.cli import app, main
from samerun.cli.output import Output
from samerun._driver.settings import Settings

def wait():
    try:
        print("waiting", flush=True)
        time.sleep(600)
    finally:
        print("cleaned up")

def fail():
    raise KeyError("a bug")

def leave():
    sys.exit("a library gave up")

def deliver(*, output: Output = Output()):
    sys.stdin.read()
    return output.deliver(saying("größe", "train.py"), Settings())

app.COMMANDS += (wait, fail, leave, deliver)
code = main()
assert not {"torch", "matplotlib", "jinja2"} & set(sys.modules)
sys.exit(code)
"""


def start(*arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), **variables}
    return subprocess.Popen(
        [sys.executable, "-c", DRIVER, *arguments],
        env=environment,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # The tests may have been started in the background, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_help_imports_nothing_heavy():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "samerun", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert (run.returncode, "samerun.cli.check" in imported) == (0, True)
    assert not imported & {
        "torch",
        "numpy",
        "scipy",
        "matplotlib",
        "jinja2",
        "samerun._driver.checking",
        "samerun._driver.rules",
    }


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.strip() == samerun.__version__


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_unwinds(number, code):
    with start("wait") as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(number)
        assert process.communicate() == ("cleaned up\n", "samerun: interrupted\n")
    assert process.returncode == code


def test_a_bug_is_never_taken_for_a_finding():
    with start("fail") as process:
        _, error = process.communicate()
    assert process.returncode == 2
    assert error.startswith("samerun: internal error")
    assert error.endswith("KeyError: 'a bug'\n")


def test_nor_is_a_library_that_exits():
    with start("leave") as process:
        assert process.communicate() == ("", "samerun: error: a library gave up\n")
    assert process.returncode == 2


def test_a_reader_that_leaves_costs_neither_the_file_nor_the_exit_code(project):
    with start("deliver", "--json", "out.json") as process:
        process.stdout.close()
        process.stdin.close()
        assert process.stderr.read() == ""
    assert process.returncode == 1
    assert json.loads((project / "out.json").read_text())["verdict"] == "different"


def test_a_terminal_without_unicode():
    with start("deliver", PYTHONIOENCODING="ascii") as process:
        output, error = process.communicate()
    assert (process.returncode, error) == (1, "")
    assert "error[step-mismatch]: gr\\xf6\\xdfe" in output
