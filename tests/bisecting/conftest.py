import os

import pytest
from projects import Project, wheel


@pytest.fixture
def project(tmp_path, monkeypatch):
    made = Project(tmp_path / "project")
    monkeypatch.chdir(made.folder)
    return made


@pytest.fixture(autouse=True)
def journals(tmp_path, monkeypatch):
    """Not through XDG_CACHE_HOME, since another value of that takes another warm interpreter."""
    monkeypatch.setattr("samerun._driver.bisecting.journal.journals_folder", lambda: tmp_path / "journals")
    return tmp_path / "journals"


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Builds a wheel in the only place where pip then looks."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(tmp_path / "wheels")}.items():
        monkeypatch.setenv(f"PIP_{name}", value)
    return lambda *about, **more: wheel(tmp_path / "wheels", *about, **more)
