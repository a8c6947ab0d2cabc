"""What a script sees in a scratch checkout. These scripts need no torch."""

import itertools
import shutil
import subprocess
import sys
import time
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
from projects import Project, snapshot, wheel, write

from samerun._core.errors import SamerunError
from samerun._core.findings import PARTS, Coverage, Result, Side
from samerun._core.jobs import Job
from samerun._driver.bisecting.revisions import Revisions
from samerun._driver.launch import parse_command
from samerun._driver.launch.workspace import Setup, Workspace
from samerun._driver.settings import Settings

SAME = Result((), (), None, Side("", 1, 1, 1, "cpu", "finished"), coverage=tuple(Coverage(p, "equal") for p in PARTS))
# As setuptools' editable installs have, which put nothing on sys.path.
FINDER = """
import importlib.util, sys

class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, "%s/src/lib/__init__.py") if name == "lib" else None

sys.meta_path.append(Finder)
"""


@pytest.fixture
def run_at(tmp_path, warm_launcher):
    """Gives what the command prints, and the verdict that two equal runs would then get."""
    numbers = itertools.count()

    def run(revision, text, scratch=tmp_path / "scratch", **settings):
        revisions = Revisions()
        prepared = revisions.prepare(revisions.named(revision), scratch / str(next(numbers)))
        command = prepared.command(parse_command(text.replace("PYTHON ", f"{sys.executable} "), is_here=False))
        with Workspace(Settings(scratch=scratch, **settings), warm_launcher) as workspace:
            running = workspace.start(Setup("side", command), Job(), workspace.new_folder("side"))
            while not running.done():
                time.sleep(0.01)
            return running.output(0), prepared.vouched(SAME).verdict

    return run


@pytest.fixture
def library(project):
    """At the tag `old`, a package in src that has changed since."""
    old = {"src/lib/__init__.py": "from lib.part import AGE", "src/lib/part.py": "AGE = 'old'"}
    project.commit("Old", {**old, "show.py": "import lib\nprint(lib.AGE)"})
    project.git("tag", "old")
    project.commit("New", {"src/lib/part.py": "AGE = 'new'", "src/lib/later.py": ""})
    return project


@pytest.mark.parametrize("install", ["path file", "finder", pytest.param("link", marks=pytest.mark.thorough), "copy"])
def test_an_installed_project_is_imported_from_the_revision(library, run_at, install):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    packages = next(library.folder.glob(".venv/lib/*/site-packages"))
    if install == "path file":
        write(packages, {"lib.pth": f"{library.folder}/src"})
    elif install == "finder":
        write(packages, {"lib.pth": "import lib_finder", "lib_finder.py": FINDER % library.folder})
    elif install == "link":
        (packages / "lib").symlink_to(library.folder / "src/lib")
    else:
        files = {f"lib/{file.name}": file.read_text() for file in library.folder.glob("src/lib/*.py")}
        files["lib-1.dist-info/direct_url.json"] = f'{{"url": "{library.folder.as_uri()}", "dir_info": {{}}}}'
        shutil.unpack_archive(wheel(library.folder.parent, "lib", "1", files), packages, "zip")
    assert subprocess.check_output([".venv/bin/python", "show.py"], text=True) == "new\n"
    assert run_at("old", ".venv/bin/python show.py") == ("old", "same")


def test_paths_into_the_working_tree_lead_to_the_revision(library, run_at, tmp_path, monkeypatch):
    library.commit("Configure", {"conf.txt": "committed"})
    outside = f"""
        import importlib.util, os, sys
        sys.path.insert(0, "{library.folder}/src")
        import lib
        print(lib.AGE, importlib.util.find_spec("lib.later") is None)
        print(open(sys.argv[1].partition("=")[2]).read(), open(os.environ["ROOT"] + "conf.txt").read())
    """
    write(tmp_path, {"outside.py": outside, "project/conf.txt": "edited", "project/src/lib/part.py": "AGE = 'edited'"})
    monkeypatch.setenv("ROOT", f"{library.folder}/")
    command = f"PYTHON {tmp_path}/outside.py --conf={library.folder}/conf.txt"
    assert run_at("HEAD", command) == ("new False\ncommitted committed", "same")
    assert run_at("old", command)[0].startswith("old True\n")
    assert run_at("old", f"PYTHONPATH={library.folder}/src sh -c 'PYTHON {library.folder}/show.py'")[0] == "old"


def test_a_changed_file_that_is_read_from_the_working_tree_gives_no_verdict(project, run_at):
    script = f"import sys\nprint(open('{project.folder}/' + sys.argv[1]).read())"
    old = project.commit("Old", {"read.py": script, "kept.txt": "kept", "conf.txt": "old"})
    project.commit("New", {"conf.txt": "new"})
    assert run_at(old, "PYTHON read.py kept.txt") == ("kept", "same")
    with pytest.raises(SamerunError, match=r"read .*project/conf\.txt from your working tree"):
        run_at(old, "PYTHON read.py conf.txt")


@pytest.mark.parametrize("sandbox", ["", pytest.param("python", marks=pytest.mark.thorough)])
def test_untracked_files_and_neighbours_are_there_and_stay_unharmed(project, run_at, tmp_path, monkeypatch, sandbox):
    script = """
        import os, pathlib, shutil, subprocess
        from helper import AGE
        top = pathlib.Path(__file__).resolve().parents[1]
        print(AGE, (top / "conf.txt").read_text(), open("../../shared/c.txt").read())
        print(sorted(name for _, _, names in os.walk("../data") for name in names))
        print(subprocess.check_output(["git", "describe", "--tags"], text=True).strip())
        open("../data/rows/a.txt", "w").write("overwritten")
        shutil.rmtree("../out")
    """
    project.commit(
        "Old", {".gitignore": "data/rows\nout", "data/keep": "", "conf.txt": "old", "sub/helper.py": "AGE=1"}
    )
    project.git("tag", "v1")
    project.commit("New", {"conf.txt": "new", "sub/helper.py": "AGE=2", "data/later": ""})
    write(project.folder, {"sub/try.py": script, "data/rows/a.txt": "a", "out/last.pt": "", "../shared/c.txt": "c"})
    monkeypatch.chdir("sub")
    monkeypatch.setenv("SAMERUN_SANDBOX", sandbox)
    before = snapshot(project.folder)
    assert run_at("v1", "PYTHON try.py") == ("1 old c\n['a.txt', 'keep']\nv1", "same")
    assert snapshot(project.folder) == before


@pytest.mark.thorough
def test_a_link_into_the_working_tree_leads_to_the_revision(project, run_at):
    Path("tracked").symlink_to(project.folder / "conf.txt")
    project.git("add", "tracked")
    old = project.commit("Old", {"conf.txt": "old", "show.py": "print(open('tracked').read(), open('mine').read())"})
    project.commit("New", {"conf.txt": "new"})
    Path("mine").symlink_to("conf.txt")
    assert run_at(old, "PYTHON show.py") == ("old old", "same")


@pytest.mark.thorough
def test_the_scratch_folder_may_be_inside_the_project(library, run_at):
    assert run_at("old", "PYTHONPATH=src PYTHON show.py", library.folder / "tmp" / "scratch")[0] == "old"


def test_a_link_of_the_revision_takes_no_untracked_file_out_of_the_checkout(project, run_at, tmp_path):
    (tmp_path / "store").mkdir()
    Path("data").symlink_to(tmp_path / "store")
    project.git("add", "data")
    old = project.commit("Old", {"show.py": "print(1)"})
    project.git("rm", "data")
    project.commit("New", {"data/keep": ""})
    write(project.folder, {"data/a.txt": "", "data/deep/keep": "", "data/deep/b.txt": ""})
    project.git("add", "data/deep/keep")
    assert run_at(old, "PYTHON show.py")[0] == "1"
    assert not list((tmp_path / "store").iterdir())


@pytest.mark.thorough
def test_a_submodule_is_at_the_commit_that_the_revision_names(project, run_at, tmp_path):
    inner = Project(tmp_path / "inner")
    inner.commit("Old", {"part.py": "AGE = 'old'"})
    project.git("submodule", "add", str(inner.folder), "vendor")
    old = project.commit("Old", {"show.py": "from vendor.part import AGE\nprint(AGE, open('vendor/data').read())"})
    inner.commit("New", {"part.py": "AGE = 'new'"})
    project.git("submodule", "update", "--remote")
    project.git("add", "vendor")
    project.commit("New")
    write(project.folder, {"vendor/data": "rows"})
    before = snapshot(project.folder)
    assert [run_at(one, "PYTHON show.py")[0] for one in (old, "HEAD")] == ["old rows", "new rows"]
    assert snapshot(project.folder) == before

    project.git("update-index", "--cacheinfo", f"160000,{'1' * 40},vendor")
    with pytest.raises(SamerunError, match="needs commit 1111111111 of the submodule vendor"):
        run_at(project.commit("Not fetched"), "PYTHON show.py")


@pytest.mark.thorough
def test_a_template_is_the_revisions(project, run_at):
    old = project.commit("Old", {"conf.txt": "old", "show.py": "print(open('conf.txt').read())"})
    project.commit("New", {"conf.txt": "new"})
    assert run_at(old, "PYTHON show.py", templates=(project.folder / "conf.txt",))[0] == "old"


@pytest.mark.thorough
def test_code_that_was_compiled_from_other_sources_proves_nothing(project, run_at):
    module = pytest.importorskip("_bisect")
    if not hasattr(module, "__file__"):
        pytest.skip("this Python has no extension module to borrow")
    old = project.commit("Old", {"fast/kernel.c": "old", "show.py": "import fast._bisect"})
    project.commit("New", {"fast/kernel.c": "new"})
    shutil.copy(module.__file__, f"fast/_bisect{EXTENSION_SUFFIXES[0]}")
    assert [run_at(one, "PYTHON show.py") for one in (old, "HEAD")] == [("", "unproven"), ("", "same")]


@pytest.mark.thorough
def test_a_library_outside_the_environment_is_compiled_once(project, run_at, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    write(tmp_path, {"site-packages/library/__init__.py": "", "own/helper.py": ""})
    project.commit("Start", {"show.py": "import helper, library"})
    assert run_at("HEAD", f"PYTHONPATH={tmp_path}/site-packages:{tmp_path}/own PYTHON show.py")[0] == ""
    assert list(tmp_path.glob("site-packages/library/__pycache__/*.pyc"))
    assert not list(tmp_path.glob("own/__pycache__/*"))
