import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from samerun._core.jobs import Job
from samerun._driver.launch import Command, Launcher, script_command

# The orphan is in a session of its own and has lost its parent, like the worker of a launcher that has died.
STUBBORN = """
    import os, signal, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        os.write(1, b"orphan %d " % os.getpid())
    else:
        os.wait()
        os.write(1, b"main %d " % os.getpid())
    time.sleep(600)
"""


def pids_in(output):
    return [int(word) for word in output.split() if word.isdigit()]


def test_stop_kills_every_descendant(launcher, write, until, alive, tmp_path):
    running = launcher.start(script_command([write("stubborn.py", STUBBORN)], 2), Job(), logs=tmp_path)
    until(lambda: len(pids_in(running.output(0) + " " + running.output(1))) == 4)
    pids = pids_in(running.output(0) + " " + running.output(1))
    assert sorted(running.pids()) == sorted(pids)
    assert running.exit_codes() == [None, None]
    running.stop()
    assert not any(map(alive, pids))
    running.stop()
    assert (running.exit_codes(), running.pids(), running.done()) == ([-9, -9], [], True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_samerun(number, write, until, alive, tmp_path):
    # A torch whose import never ends keeps one parent busy.
    write("library/torch.py", "import time; time.sleep(600)")
    owner = write(
        "owner.py",
        f"""
        import pathlib, signal, sys, time
        from samerun._core.jobs import Job
        from samerun._driver.launch import Launcher, script_command
        assert "torch" not in sys.modules
        signal.signal(signal.SIGINT, signal.default_int_handler)
        folder = pathlib.Path({str(tmp_path)!r})
        with Launcher() as launcher:
            importing = script_command([{write("later.py", "def main(): import torch")!r}], 1)
            launcher.start(importing, Job(), logs=folder / "importing", env={{"PYTHONPATH": str(folder / "library")}})
            running = launcher.start(script_command([{write("stubborn.py", STUBBORN)!r}], 1), Job(), logs=folder)
            while len(running.output(0).split()) < 4 and not running.done():
                time.sleep(0.02)
            print("ready", flush=True)
            time.sleep(600)
        """,
    )
    with subprocess.Popen([sys.executable, owner], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"ready\n"
        pids = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.send_signal(number)
    assert len(pids) == 5
    until(lambda: not any(map(alive, pids)))


def test_a_stopped_request_never_starts(write, tmp_path):
    script = write("touch.py", f"import time; time.sleep(60); open({str(tmp_path / 'ran')!r}, 'w')")
    before = set(psutil.Process().children(recursive=True))
    with Launcher() as launcher:
        running = launcher.start(script_command([script], 2), Job(), logs=tmp_path)
        running.stop()
        assert running.exit_codes() == [-9, -9]
    assert set(psutil.Process().children(recursive=True)) <= before
    assert not (tmp_path / "ran").exists()


def test_cpu_time_counts_descendants_that_have_ended(launcher, write, until, tmp_path):
    script = write(
        "busy.py",
        """
        import os, time
        if os.fork() == 0:
            while time.process_time() < 0.3:
                pass
            os._exit(0)
        os.wait()
        print("idle")
        time.sleep(600)
        """,
    )
    running = launcher.start(script_command([script], 1), Job(), logs=tmp_path)
    until(lambda: running.output(0) == "idle")
    used = running.cpu_seconds()
    running.stop()
    assert 0.25 <= used <= running.cpu_seconds()


def test_exit_codes_and_output(run, tmp_path):
    script = r"cat; printf 'a\nb\n10%%\r100%%\n\377\n' >&2; echo $A $OMP_NUM_THREADS; pwd; kill -TERM $$"
    running = run(Command(("sh", "-c", script), {"A": "1"}), cwd=tmp_path, env={"OMP_NUM_THREADS": "3"})
    assert running.exit_codes() == [-signal.SIGTERM]
    assert running.output(0, last_lines=5).split("\n") == ["b", "100%", "\ufffd", "1 3", str(tmp_path)]
    missing = run(Command((str(tmp_path / "gone"),)))
    assert missing.exit_codes() == [127]
    assert "cannot start" in missing.output(0)


def test_runs_from_many_threads_get_their_own_ports(launcher, until, tmp_path):
    command = Command(("sh", "-c", "echo $RANK $WORLD_SIZE $MASTER_ADDR $MASTER_PORT; exec sleep 600"), {}, 2)
    # More than a socket's buffer holds.
    env = {f"BIG_{index}": "x" * 100_000 for index in range(4)}
    with ThreadPoolExecutor(8) as threads:
        runs = list(threads.map(lambda i: launcher.start(command, Job(), logs=tmp_path / str(i), env=env), range(8)))
    until(lambda: all(running.output(0) and running.output(1) for running in runs))
    seen = [running.output(1).split() for running in runs]
    for running in runs:
        running.stop()
    assert {tuple(words[:3]) for words in seen} == {("1", "2", "127.0.0.1")}
    assert len({words[3] for words in seen}) == 8


def attached(command):
    imports = "import sys; from samerun._core.jobs import Job; from samerun._driver.launch import *"
    code = f"{imports}; sys.exit(run_attached({command!r}, Job()))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], text=True, start_new_session=True, **pipes)


def test_a_failed_attached_rank_ends_the_others():
    with attached(Command(("sh", "-c", "[ $RANK = 1 ] && kill -KILL $$; exec sleep 600"), {}, 2)) as process:
        assert process.wait() == 128 + signal.SIGKILL
