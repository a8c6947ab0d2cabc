import os
import random
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from samerun._driver.launch import overlays

OPERATIONS = Path(__file__).parent / "scripts/random_operations.py"
SEEDS = "24"


@pytest.mark.on("root", "namespace", "landlock", "old-landlock", "python")
def test_random_operations_act_as_on_a_real_copy(project):
    chance = random.Random(0)
    subprocess.run([sys.executable, OPERATIONS, "fill", SEEDS], cwd=project.folder, check=True, capture_output=True)
    project.shared = [path for path in sorted(project.folder.rglob("*")) if chance.random() < 0.2]
    twin = shutil.copytree(project.folder, project.root / "twin", symlinks=True)
    plain = subprocess.check_output([sys.executable, OPERATIONS, "play", SEEDS], cwd=twin, text=True)
    seen = project.run(OPERATIONS, "play", SEEDS)
    for ours, theirs in zip(seen.splitlines(), plain.splitlines(), strict=True):
        assert ours == theirs


def test_a_run_shares_its_changes_and_another_run_sees_none(project):
    project.run("import os, shutil; shutil.rmtree('checkpoints'); open('new.pt', 'w').close()")
    look = "import glob; print(sorted(glob.glob('**/*.pt', recursive=True)))"
    assert project.run(look) == "['new.pt']"
    assert project.run(look, overlay="other") == "['checkpoints/last.pt', 'checkpoints/old/first.pt']"


def test_the_standard_library_reads_back_what_it_wrote(project):
    with sqlite3.connect(project.folder / "runs.db") as database:
        database.executescript("create table runs (loss); insert into runs values (1)")
    database.close()
    project.run(
        """
        import gzip, importlib, io, logging.handlers, os, pathlib, shutil, sqlite3, subprocess, sys, tarfile, tempfile

        handler = logging.handlers.RotatingFileHandler("train.log", maxBytes=16, backupCount=1)
        for line in ("line 2", "line 3"):
            handler.emit(logging.makeLogRecord({"msg": line}))
        assert (open("train.log.1").read(), open("train.log").read()) == ("line 1\\nline 2\\n", "line 3\\n")

        with sqlite3.connect("runs.db") as database:
            database.execute("insert into runs values (2)")
        reader = sqlite3.connect("file:runs.db?mode=ro", uri=True)
        assert reader.execute("select sum(loss) from runs").fetchone() == (3,)
        assert sqlite3.connect(":memory:").execute("select 1").fetchone() == (1,)

        with tempfile.NamedTemporaryFile(dir="checkpoints") as file, tempfile.TemporaryFile(dir=".") as nameless:
            assert os.path.basename(file.name) in os.listdir("checkpoints") and nameless.write(b"x")
        assert sorted(os.listdir("checkpoints")) == ["last.pt", "old"]

        with io.FileIO("checkpoints/last.pt", "w") as raw:
            raw.write(b"mine")
        assert isinstance(raw, io.FileIO) and isinstance(open("train.log", "rb", buffering=0), io.FileIO)
        shutil.unpack_archive(shutil.make_archive("saved", "gztar", "checkpoints"), "unpacked")
        shutil.move(shutil.copytree("unpacked", tempfile.mkdtemp() + "/copy"), "moved")
        assert pathlib.Path("moved/last.pt").read_text() == "mine"
        shutil.move("checkpoints/old", tempfile.mkdtemp())
        assert os.listdir("checkpoints") == ["last.pt"]

        os.link("config.yaml", "linked.yaml")
        open("linked.yaml", "w").write("changed")
        assert open("config.yaml").read() == "changed"

        os.makedirs("outputs/today")
        pathlib.Path("outputs/today/made.py").write_text("VALUE = 3")
        sys.path.append(os.path.abspath("outputs/today"))
        assert importlib.import_module("made").VALUE == 3
        child = "import os; open('../../train.log', 'w').write(os.getcwd())"
        subprocess.run([sys.executable, "-c", child], cwd="outputs/today", check=True)
        assert open("train.log").read() == os.path.abspath("outputs/today")
        """
    )


def test_processes_that_race_to_append_lose_nothing(project):
    project.run(
        """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(6)

        def append():
            barrier.wait()
            with open("train.log", "a") as log:
                log.write("more\\n")

        processes = [context.Process(target=append) for _ in range(6)]
        [process.start() for process in processes]
        [process.join() for process in processes]
        assert open("train.log").read() == "line 1\\n" + "more\\n" * 6
        """
    )


def test_temporary_folders_are_real_and_end_with_the_run(project):
    overlay = "an-overlay-whose-path-is-far-too-long-for-a-socket-" * 2
    made = project.run(
        f"""
        import multiprocessing.connection, os, subprocess, tempfile
        folder = tempfile.mkdtemp()
        subprocess.run(["sh", "-c", "echo native > made"], cwd=folder, check=True)
        assert open(folder + "/made").read() == "native\\n"
        multiprocessing.connection.Listener(family="AF_UNIX").close()
        os.symlink(os.path.abspath("checkpoints"), folder + "/link")
        open(folder + "/link/last.pt", "w").write("through a link")
        assert open("checkpoints/last.pt").read() == "through a link"
        assert tempfile.gettempdir() == {str(project.folder)!r}
        open(os.path.join(tempfile.gettempdir(), "train.log"), "w").close()
        open(os.devnull, "w").write("dropped")
        assert "Pid" in open("/proc/self/status").read()
        print(folder)
        """,
        overlay=overlay,
        env={"TMPDIR": str(project.folder), "SAMERUN_TRUST": "sh"},
    )
    assert Path(made, "made").exists()
    overlays.discard(project.root / overlay)
    assert not os.path.lexists(Path(made).parent)
    assert not (project.root / overlay).exists()


def test_only_passthrough_folders_and_the_own_caches_of_compilers_are_written_directly(project):
    record, triton, mixed = project.root / "record", project.home / ".triton", project.root / "all-my-things"
    for folder in (record, triton, mixed):
        folder.mkdir()
    project.run(
        f"""
        import os, pathlib, subprocess
        for folder in ({str(record)!r}, {str(triton)!r}, {str(mixed)!r}, os.environ["HOME"]):
            pathlib.Path(folder, "part").write_text("data")
            pathlib.Path(folder, "part").rename(f"{{folder}}/made")
            assert pathlib.Path(folder, "made").read_text() == "data"
        os.makedirs(build := os.environ["TORCH_EXTENSIONS_DIR"] + "/mine")
        subprocess.run(["sh", "-c", "echo > $TORCH_EXTENSIONS_DIR/mine/built"], check=True)
        assert os.listdir(build) == ["built"]
        """,
        passthrough=[str(record)],
        env={"TORCH_EXTENSIONS_DIR": str(mixed), "SAMERUN_TRUST": "sh"},
    )
    assert [path.name for folder in (record, triton) for path in folder.iterdir()] == ["made", "made"]
    assert not list(mixed.iterdir())
    assert not (project.home / "made").exists()


def test_a_template_is_read_in_place_of_its_file(project):
    copy = project.root / "expanded.yaml"
    copy.write_text("batch: 8")
    (project.folder / "alias.yaml").symlink_to("config.yaml")
    templates = {str(project.folder / "alias.yaml"): str(copy)}
    script = "import os; print(open('config.yaml').read(), os.path.getsize('alias.yaml')); open('alias.yaml', 'w')"
    assert project.run(script, templates=templates) == "batch: 8 8"
    assert project.run(script, templates=templates) == "0"
    assert copy.read_text() == "batch: 8"


@pytest.mark.on("landlock", "python")
def test_a_write_that_is_not_redirected_is_refused(project):
    output = project.run(
        """
        import os, sqlite3, tempfile
        kept_by_a_library = open.__wrapped__
        for attempt in (
            lambda: kept_by_a_library("train.log", "w"),
            lambda: os.remove.__wrapped__("train.log"),
            lambda: sqlite3.Connection("new.db"),
        ):
            try:
                attempt()
            except PermissionError as error:
                print(error.strerror)
        kept_by_a_library("train.log").read()
        kept_by_a_library(tempfile.mkdtemp() + "/fresh", "w").close()
        """
    )
    assert output.splitlines() == ["samerun could not redirect this write, and refused it"] * 3


@pytest.mark.on("landlock")
def test_hydra_works_in_its_output_folder(project):
    project.write("conf/config.yaml", "batch: 4")
    output = project.run(
        f"""
        import hydra, logging, os

        @hydra.main({str(project.folder / "conf")!r}, "config", version_base=None)
        def main(config):
            logging.info("started")
            open("model.pt", "w").close()
            print(os.path.relpath(".", hydra.utils.get_original_cwd()), sorted(os.listdir()), config.batch)

        main()
        """,
        "hydra.job.chdir=true",
        "hydra.run.dir=outputs/run",
    )
    assert output.endswith("outputs/run ['.hydra', 'model.pt', 'script.log'] 4")
