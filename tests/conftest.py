import sys
import textwrap

import pytest

from samerun._driver import checking
from samerun._driver.launch import Launcher, parse_command, script_command
from samerun._driver.settings import Settings


@pytest.fixture(scope="session")
def warm_launcher():
    """One for the whole session, so that torch is imported once for each rank and not once for each test."""
    with Launcher() as launcher:
        yield launcher


@pytest.fixture
def check_script(warm_launcher, tmp_path, monkeypatch):
    """Writes `source` as train.py and checks it for real: at 1 and `n` processes, or with two commands."""
    monkeypatch.chdir(tmp_path)

    def run(source, *args, n=2, reference=None, candidate=None, **settings):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        if reference:
            commands = [parse_command(text.replace("PYTHON", sys.executable)) for text in (reference, candidate)]
        else:
            commands = [script_command(["train.py", *args], processes) for processes in (1, n)]
        return checking.check(*commands, Settings(**{"try_fixes": False, **settings}), launcher=warm_launcher)

    return run
