import os
from pathlib import Path

import pytest
from report.results import SCRIPT


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The source behind the sample results, in the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    (tmp_path / "train.py").write_text(SCRIPT, encoding="utf-8")
    return tmp_path / "train.py"


@pytest.fixture
def snapshot():
    """Compare text with a stored file. Run with UPDATE_SNAPSHOTS=1 to write it, then read the diff."""

    def compare(name, text):
        file = Path(__file__).parent / "snapshots" / name
        if os.environ.get("UPDATE_SNAPSHOTS"):
            file.write_text(text, encoding="utf-8")
        assert text == file.read_text(encoding="utf-8")

    return compare
