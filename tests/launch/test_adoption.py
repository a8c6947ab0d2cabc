"""The Python processes that a command starts are warm forks, and nothing else about them changes."""

import json
import sys
from pathlib import Path

import pytest

from samerun._core.jobs import Job
from samerun._driver.launch import Command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the sockets that it needs")

IS_WARM = "'samerun._agent.warm_start.child' in sys.modules"
STARTER = """
    import json, os, signal, subprocess, sys
    import torch

    def start(*arguments, rank="1", env=os.environ, **options):
        options["env"] = {**env, "LOCAL_RANK": rank}
        return subprocess.Popen([sys.executable, "child.py", *arguments], stdout=subprocess.PIPE, text=True, **options)
"""


@pytest.fixture
def output(run, write, tmp_path):
    def output(starter, child=""):
        write("child.py", child)
        running = run(Command((sys.executable, write("train.py", starter))), cwd=tmp_path, adopts=True)
        text = running.output(0)
        running.stop()
        return text

    return output


def test_a_child_has_its_starters_files_variables_and_exit_code(output):
    starter = f"""{STARTER}
    reading, writing = os.pipe()
    child = start(str(writing), pass_fds=[writing], stdin=subprocess.PIPE, env={{**os.environ, "GIVEN": "a b"}})
    os.close(writing)
    print(child.communicate("typed")[0].strip(), child.returncode, os.read(reading, 9), os.read(reading, 9))
    """
    child = f"""
        import os, sys, torch
        os.write(int(sys.argv[1]), b"piped")
        print({IS_WARM}, input(), os.environ["GIVEN"])
        sys.exit(3)
    """
    assert output(starter, child) == "True typed a b 3 b'piped' b''"


def test_signals_reach_a_child_and_killing_it_ends_its_work(output, until, alive):
    starter = f"""{STARTER}
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGKILL):
        child = start()
        pid = int(child.stdout.readline())
        child.send_signal(number)
        print(child.wait(), repr(child.stdout.read()), pid == child.pid)
    """
    child = """
        import os, signal, sys, time, torch
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        print(os.getpid())
        time.sleep(300)
    """
    assert output(starter, child).splitlines() == ["7 '' False", "-15 '' False", "-9 '' False"]


def test_spawned_ranks_are_warm_and_share_no_hash_seed(output):
    starter = f"""
        import json, sys
        import torch.multiprocessing as mp

        def work(rank, queue, barrier):
            queue.put([{IS_WARM}, hash("a")])
            barrier.wait()

        if __name__ == "__main__":
            queue, barrier = mp.get_context("spawn").SimpleQueue(), mp.get_context("spawn").Barrier(2)
            mp.spawn(work, (queue, barrier), 2)
            print(json.dumps([[{IS_WARM}, hash("a")], queue.get(), queue.get()]))
    """
    warm, hashes = zip(*json.loads(output(starter).splitlines()[0]), strict=True)
    assert all(warm) and len(set(hashes)) == 3


def test_a_child_with_limits_of_its_own_is_left_alone(output):
    starter = f"""{STARTER}
    import resource
    print(start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99))).communicate()[0].strip())
    """
    assert output(starter, f"import sys, torch\nprint({IS_WARM})") == "False"


def test_a_helper_of_the_same_rank_keeps_its_own_pid(output):
    starter = f"""{STARTER}
    child = start(rank="0")
    print(child.communicate()[0].split() == [str(child.pid), str(os.getpid())])
    """
    assert output(starter, "import os, torch\nprint(os.getpid(), os.getppid())") == "True"


def test_torchrun_and_its_ranks_are_warm(run, write, tmp_path):
    script = write(
        "train.py", f"import os, sys, torch\nopen(os.environ['RANK'], 'w').write(f\"{{{IS_WARM}}} {{hash('a')}}\")"
    )
    torchrun = str(Path(sys.executable).with_name("torchrun"))
    running = run(Command((torchrun, "--standalone", "--nproc-per-node=2", script)), Job(), cwd=tmp_path, adopts=True)
    running.stop()
    first, second = ((tmp_path / rank).read_text().split() for rank in "01")
    assert running.exit_codes() == [0] and first[0] == second[0] == "True" and first[1] != second[1]
