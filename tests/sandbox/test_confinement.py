"""What Python cannot see: other programs and native code. `Project.start` asserts that no real file has changed."""

import os
import socket
import sqlite3
import sys
import tempfile
from pathlib import Path

import pytest

from samerun._core.errors import SamerunError
from samerun._driver.launch import overlays

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount and to give files away")
PROGRAMS = (
    "rm -r checkpoints/old",
    "mv train.log moved.log",
    "cp config.yaml checkpoints/last.pt",
    "echo 1 > config.yaml",
)


def database(project):
    with sqlite3.connect(project.folder / "runs.db") as runs:
        runs.executescript("create table runs (loss); insert into runs values (1)")
    runs.close()


@pytest.mark.on("root", "namespace")
def test_in_a_namespace_programs_and_native_code_work_on_the_overlay(project):
    database(project)
    project.run(
        f"""
        import ctypes, os, sqlite3, subprocess, sys
        assert [os.system(command) for command in {PROGRAMS}] == [0] * 4
        assert sorted(os.listdir()) == ["checkpoints", "config.yaml", "moved.log", "runs.db"]
        assert [open(name).read() for name in ("checkpoints/last.pt", "config.yaml")] == ["batch: {{32/n}}\\n", "1\\n"]
        os.rename("checkpoints", "renamed")
        assert subprocess.check_output(["ls", "renamed"]) == b"last.pt\\n"

        with sqlite3.connect(":memory:") as attached:
            attached.executescript("attach 'runs.db' as real; update runs set loss = 2; vacuum real into 'copy.db'")
        assert sqlite3.connect("copy.db").execute("select * from runs").fetchall() == [(2,)]
        assert ctypes.CDLL(None).unlink(b"runs.db") == 0 and not os.path.exists("runs.db")
        subprocess.run([sys.executable, "-I", "-c", "open('moved.log', 'w').write('isolated')"], env={{}}, check=True)
        assert open("moved.log").read() == "isolated"
        """
    )


@pytest.mark.on("landlock", "old-landlock")
def test_under_landlock_their_writes_fail_and_their_reads_and_temporary_files_work(project):
    database(project)
    (project.home / "staged").write_text("data")
    project.run(
        f"""
        import ctypes, os, sqlite3, subprocess, sys
        assert all(os.system(command) for command in {PROGRAMS})
        assert ctypes.CDLL(None).unlink(b"runs.db") == ctypes.CDLL(None).truncate(b"runs.db", 0) == -1
        assert subprocess.run([sys.executable, "-I", "-c", "open('train.log', 'w')"], env={{}}).returncode
        attached = sqlite3.connect(":memory:")
        assert attached.execute("attach 'runs.db' as real").execute("select * from runs").fetchall() == [(1,)]
        try:
            sys.exit(attached.execute("delete from runs"))
        except sqlite3.OperationalError:
            pass

        assert os.environ["TMPDIR"] == os.environ["HOME"]
        for env in (None, dict(os.environ)):
            copied = subprocess.check_output('f=$(mktemp); cp $TMPDIR/staged $f; cat $f', shell=True, env=env)
            assert copied == b"data"
        """,
        env={"TMPDIR": str(project.home)},
    )


@pytest.mark.on("python")
def test_with_neither_they_are_refused_unless_they_only_read_or_are_trusted(project):
    database(project)
    harmful = [
        *PROGRAMS,
        "ls | xargs rm",
        "echo $(rm train.log)",
        "git checkout .",
        "env A=1 rm train.log",
        "nice -n 1 rm x",
    ]
    harmful += [
        f"{sys.executable} -I -c 1",
        f"PYTHONPATH=. {sys.executable} -c 1",
        "ls;rm train.log",
        "ls >> train.log",
    ]
    harmful += ["for name in *.log; do rm $name; done", "exec rm train.log", "git -C . clean -f"]
    harmless = [
        "cat train.log | wc -l 2>/dev/null",
        "git -C . status 2>&1",
        f"A=1 nice -n 1 {sys.executable} -u -c 1",
        "sync",
    ]
    output = project.run(
        f"""
        import os, sqlite3, subprocess
        def refusal(action, *arguments, kind=PermissionError):
            try:
                action(*arguments)
            except kind as error:
                return error

        assert [command for command in {harmful} if not refusal(os.system, command)] == []
        assert [command for command in {harmless} if refusal(os.system, command + " >/dev/null")] == []
        assert refusal(os.execvp, "rm", ["ls", "train.log"]) and refusal(os.posix_spawn, "/bin/rm", ["rm", "x"], {{}})
        assert refusal(subprocess.run, ["not-installed"], kind=FileNotFoundError)
        attach = sqlite3.connect(":memory:").execute
        for statement in ("attach 'runs.db' as real", "attach 'runs' || '.db' as real", "vacuum into 'copy.db'"):
            assert refusal(attach, statement, kind=sqlite3.DatabaseError)
        attach("attach ':memory:' as scratch").execute("vacuum")
        print(refusal(subprocess.run, ["rm", "train.log"]).strerror)
        """,
        env={"SAMERUN_TRUST": "other,sync"},
    )
    assert "samerun refused the program rm" in output
    assert output.endswith("SAMERUN_TRUST=rm")


def test_a_python_child_with_an_environment_of_its_own_shares_the_overlay(project):
    project.write("own/module.py", "")
    project.run(
        """
        import os, subprocess, sys
        child = [sys.executable, "-c", "import module; open('train.log', 'a').write('child ')"]
        subprocess.run(child, env={**os.environ, "PYTHONPATH": "own"}, check=True)
        subprocess.run(child, env={b"PYTHONPATH": b"own"}, check=True)
        os.environ.clear()
        os.environ["PYTHONPATH"] = "own"
        subprocess.run(child, check=True)
        assert open("train.log").read() == "line 1\\n" + "child " * 3 and dict(os.environ) == {"PYTHONPATH": "own"}
        """
    )


@pytest.mark.on("root", "namespace", "landlock")
def test_ranks_share_one_view_and_samerun_reads_what_they_wrote(project):
    """Each first finds the other's file missing, which a view of its own would remember."""
    script = project.script(
        """
        import os, time
        rank = int(os.environ["RANK"])
        def wait_for(name):
            deadline = time.monotonic() + 120
            while not os.path.exists(name):
                assert time.monotonic() < deadline
                time.sleep(0.01)

        for turn in range(6):
            if turn % 2 == rank:
                os.makedirs(f"out/{turn}")
            wait_for(f"out/{turn}")
        with open("train.log", "a") as log:
            log.write("more\\n")
        if rank:
            os.remove("config.yaml")
            os.symlink("train.log", "latest")
        print("done", file=open("/dev/stdout", "a"))
        """
    )
    assert project.launch([sys.executable, script], 2) == [(0, "done")] * 2
    written = project.root / "overlay/files" / project.folder.relative_to("/")
    assert {path.name: path.read_text() for path in written.iterdir() if not path.is_dir()} == dict.fromkeys(
        ("train.log", "latest"), "line 1\nmore\nmore\n"
    )
    assert not (project.root / "overlay/mounts").exists()


def test_a_shell_script_as_the_command(project):
    [(code, output)] = project.launch(["sh", "-c", "rm -r checkpoints && echo $WANDB_MODE > new && cat new && ls"])
    expected = {
        "namespace": "disabled\nconfig.yaml\nnew\ntrain.log",
        "landlock": "Permission denied",
        "python": "refused",
    }
    assert expected[project.level] in output
    assert (code == 0) == (project.level == "namespace")


@pytest.mark.on("landlock")
@pytest.mark.parametrize(("level", "message"), [("namespace", "does not offer"), ("strong", "must be one of")])
def test_a_level_that_cannot_be_had_starts_nothing(project, level, message):
    [(code, output)] = project.launch(["sh", "-c", "echo started"], env={"SAMERUN_SANDBOX": level})
    assert code == 126
    assert message in output
    assert "started" not in output


@pytest.mark.on("root", "namespace", "landlock")
def test_a_copy_of_the_overlay_gives_another_run_the_same_view(project):
    project.shared = [project.folder / "train.log"]
    project.run(
        """
        import os, shutil
        shutil.rmtree("checkpoints"); os.mkdir("checkpoints"); os.mkfifo("checkpoints/pipe"); os.remove("config.yaml")
        open("checkpoints/new.pt", "w").close(); open("train.log", "a").write("line 2")
        """
    )
    overlays.copy(project.root / "overlay", project.root / "second")
    look = "import glob; print(sorted(glob.glob('**', recursive=True)), open('train.log').read().split())"
    seen = project.run(look, overlay="second")
    assert seen == "['checkpoints', 'checkpoints/new.pt', 'train.log'] ['line', '1', 'line', '2']"


@pytest.mark.on("namespace", "landlock")
def test_the_script_is_its_own_user_and_reaches_devices_shared_memory_and_sockets(project):
    project.write("locked", "").chmod(0o400)
    with socket.socket(socket.AF_UNIX) as server, tempfile.TemporaryDirectory(dir="/dev/shm") as staged:
        server.bind(str(project.home / "service"))
        server.listen()
        Path(staged).chmod(0o777)
        Path(staged, "data").touch()
        output = project.run(
            f"""
            import multiprocessing.shared_memory, os, pty, socket
            socket.socket(socket.AF_UNIX).connect({server.getsockname()!r})
            memory = multiprocessing.shared_memory.SharedMemory(create=True, size=8)
            assert os.path.exists(f"/dev/shm/{{memory.name}}")
            memory.unlink(), pty.openpty(), open("/proc/self/comm", "w").write("renamed")
            os.remove("{staged}/data")
            assert os.listdir({staged!r}) == []
            assert [name for name in ("locked", "/usr", ".") if os.access(name, os.W_OK)] == ["."]
            print(os.getuid(), os.getgid(), os.stat("train.log").st_uid, os.getcwd())
            """
        )
        assert Path(staged, "data").exists()
    owner = project.folder.stat()
    assert output == f"{owner.st_uid} {owner.st_gid} {owner.st_uid} {project.folder}"


@needs_root
@pytest.mark.on("root", "namespace")
def test_a_mount_inside_the_project_is_seen_and_protected(project):
    disk = project.root / "disk"
    (disk / "images").mkdir(parents=True)
    (disk / "images/0.png").write_text("image")
    (project.folder / "data").mkdir()
    project.traits["binds"] = [[str(disk), str(project.folder / "data")]]
    project.run(
        """
        import os, shutil
        assert os.system("rm train.log") and os.system("chmod 600 train.log") and os.access("train.log", os.W_OK)
        assert open("train.log", "a").write("more") and open("train.log").read() == "line 1\\nmore"
        assert os.system("cp data/images/0.png data/1.png && rm -r data/images") == 0
        assert os.listdir("data") == ["1.png"]
        shutil.rmtree("data")
        assert not os.path.exists("data")
        """
    )
    assert [path.name for path in disk.rglob("*")] == ["images", "0.png"]


@pytest.mark.on("namespace", "landlock")
def test_the_user_can_remove_all_that_a_run_left(project):
    script = project.script("import os; os.makedirs('closed/inner'); open('closed/a', 'w'); os.chmod('closed', 0o500)")
    assert project.launch([sys.executable, script]) == [(0, "")]
    assert list((project.root / "overlay/files").rglob("a"))
    imports = f"from pathlib import Path; from {overlays.__name__} import discard"
    remove = f"{imports}; discard(Path({str(project.root / 'overlay')!r}))"
    assert project.start([sys.executable, "-c", remove], dict).returncode == 0
    assert not (project.root / "overlay").exists()


@pytest.mark.on("landlock")
def test_a_check_explains_a_write_that_was_refused(project, check_script, monkeypatch):
    monkeypatch.setenv("SAMERUN_SANDBOX", project.level)
    with pytest.raises(SamerunError, match=r"(?s)Permission denied.*could not redirect"):
        check_script("import subprocess; subprocess.run(['rm', 'train.py'], check=True)")
    assert Path("train.py").exists()


@pytest.mark.on("root")
def test_a_folder_that_another_program_removes_does_not_stop_the_run(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm"):
        project.run("open('new.pt', 'w').write('kept')")
    assert project.run("print(open('new.pt').read())") == "kept"
