"""Releases from local wheels, for an environment that has no pip."""

import shutil
import subprocess
import sys

import pytest
from projects import TRAIN, recipe, snapshot, write

from samerun._core.errors import SamerunError
from samerun._driver.bisecting.bisection import bisect
from samerun._driver.bisecting.releases import Releases
from samerun._driver.launch import Command, parse_command
from samerun._driver.report.terminal import to_text
from samerun._driver.settings import Settings


@pytest.fixture
def environment(tmp_path, publish):
    """With a stand-in for torch, and a helper."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    for name in ("torch", "helper"):
        wheel = publish(name, "1.0", {f"{name}.py": "AGE = 1"})
        shutil.unpack_archive(wheel, next(tmp_path.glob("env/lib/*/site-packages")), "zip")
        publish(name, "2.0", {f"{name}.py": "AGE = 2"})
    return tmp_path / "env"


def releases_of(package, environment):
    command = Command((str(environment / "bin/python"), "-B", "-c", "from show import *"))
    return Releases(package, command, lambda text, share: None), command


def printed(command):
    return subprocess.check_output(command.argv, env=command.venue.env, text=True).strip()


def test_a_release_gets_what_it_needs_but_no_other_torch(environment, publish, tmp_path):
    show = {"show.py": "import helper, torch\nprint(helper.AGE, torch.AGE)"}
    for version in ("0.9", "1.1rc1", "1.9"):
        publish("trainer", version, show)
    publish("trainer", "1.0", show, requires=["helper>=2", "torch"])
    publish("trainer", "1.10", show, requires=["torch>=2"])
    before = snapshot(environment)
    releases, command = releases_of("Trainer", environment)
    old, new = releases.named("v1"), releases.named("1.10")
    assert [one.id for one in releases.history(old, new)] == ["1.9", "1.10"]
    assert [one.id for one in releases.history(releases.named("0.9"), releases.named("1.1rc1"))] == ["1.0", "1.1rc1"]
    assert printed(releases.prepare(old, tmp_path / "old").command(command)) == "2 1"
    with pytest.raises(SamerunError, match=r"depends on torch>=2, and you have torch 1\.0"):
        releases.prepare(new, tmp_path / "new")
    with pytest.raises(SamerunError, match=r"no release 'main' .* 1\.1rc1, 1\.9"):
        releases.named("main")
    assert snapshot(environment) == before


@pytest.mark.thorough
def test_torch_itself_is_installed_unless_it_is_there(environment, tmp_path):
    releases, _ = releases_of("torch", environment)
    command = Command((str(environment / "bin/python"), "-c", "import torch; print(torch.AGE)"))
    assert releases.prepare(releases.current(), tmp_path / "1").folder is None
    assert printed(releases.prepare(releases.named("2.0"), tmp_path / "2").command(command)) == "2"


@pytest.mark.thorough
def test_a_yanked_release_can_only_be_an_end(environment, publish, tmp_path, monkeypatch):
    links = [
        f'<a href="{publish("trainer", version, {}).as_uri()}" {"data-yanked" * (version == "2")}="">file</a>'
        for version in "123"
    ]
    write(tmp_path, {"index.html": "<!DOCTYPE html>" + "".join(links)})
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index.html"))
    releases, _ = releases_of("trainer", environment)
    assert [one.id for one in releases.history(releases.named("1"), releases.named("3"))] == ["3"]
    assert releases.prepare(releases.named("2"), tmp_path / "2").version.name == "trainer 2"
    with pytest.raises(SamerunError, match=r"no release '2\.5' for this Python\. The nearest are 1, 3\.$"):
        releases.named("2.5")
    with pytest.raises(SamerunError, match="pip finds no release of 'other'"):
        releases_of("other", environment)


@pytest.mark.thorough
def test_it_finds_the_release_that_repaired_a_fault(publish, tmp_path, monkeypatch):
    for version, delta in (("1.0", 0.5), ("1.2", 0.5), ("2.0", 1.0)):
        publish("recipe", version, {"recipe/__init__.py": recipe(delta)})
    publish("recipe", "1.1", {}, requires=["missing"])
    write(tmp_path, {"run/train.py": TRAIN})
    monkeypatch.chdir(tmp_path / "run")
    found = bisect(parse_command(f"{sys.executable} train.py"), "2.0", "1.0", Settings(), package="recipe")
    assert ([one.id for one in (*found.suspects, *found.pair)], found.is_repair) == (["2.0", "2.0", "1.2"], True)
    assert [(step.candidate.id, step.answer) for step in found.steps][1] == ("1.1", "skipped")
    assert "does not install" in found.steps[1].detail
    assert "objective-mismatch" in to_text(found.result)
    assert "samerun-" not in to_text(found.result)

    write(tmp_path, {"run/recipe.py": recipe()})
    with pytest.raises(SamerunError, match="does not import recipe, or takes it from a folder of its own"):
        bisect(parse_command(f"{sys.executable} train.py"), "2.0", "1.0", Settings(), package="recipe")
