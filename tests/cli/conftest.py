import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder with a script and no settings."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samerun.toml").touch()
    (tmp_path / "train.py").write_text("raise SystemExit('this must not run')\n")
    return tmp_path
