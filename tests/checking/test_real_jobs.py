"""`record` and `run` through the real command: the job gets what it would get without them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from samerun._core.jobs import Job, Recording
from samerun._driver import checking
from samerun._driver.launch import script_command
from samerun._driver.settings import Settings

RECORD = [sys.executable, "-m", "samerun", "record", "-o", "record", "--"]
RUN = [sys.executable, "-m", "samerun", "run", "--fix", "--"]
BUFFERED = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}

# The pipe gets a byte for each signal, even for two that come before Python can run a handler.
LISTENER = """
import os, signal, sys
heard, tell = os.pipe()
os.set_blocking(tell, False)
signal.set_wakeup_fd(tell)
for number in map(int, sys.argv[1:]):
    signal.signal(number, lambda *_: None)
print(os.getpid(), flush=True)
while True:
    print(os.read(heard, 1)[0], flush=True)
"""
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGXCPU, signal.SIGALRM]


@pytest.mark.parametrize("samerun", [RECORD, RUN], ids=["record", "run"])
def test_each_signal_arrives_once_and_none_orphans_the_script(tmp_path, samerun):
    (tmp_path / "scratch").mkdir()
    command = [*samerun, sys.executable, "-S", "-c", LISTENER, *(str(int(number)) for number in SIGNALS)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = {**os.environ, "TMPDIR": str(tmp_path / "scratch")}
    with subprocess.Popen(command, cwd=tmp_path, env=env, text=True, start_new_session=True, **pipes) as job:
        try:
            assert int(job.stdout.readline()) == job.pid
            for send in (os.killpg, os.kill):
                for number in SIGNALS:
                    send(job.pid, number)
                    assert int(job.stdout.readline()) == number
        finally:
            job.kill()
        assert job.communicate()[0] == ""
    assert job.returncode == -signal.SIGKILL
    assert list((tmp_path / "scratch").iterdir()) == []


def test_the_command_has_its_input_its_status_and_a_shells_signals(tmp_path):
    script = 'read line; echo "$line"; yes | head -n 1; exit 7'
    done = subprocess.run([*RECORD, "sh", "-c", script], cwd=tmp_path, input="hello\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "hello\ny\n")
    assert done.stderr == "samerun: no PyTorch training was seen, so record holds no record of this command\n"


def test_a_command_that_cannot_start_gets_one_message(tmp_path):
    (tmp_path / "job").write_text("#!/no/such/interpreter\n")
    (tmp_path / "job").chmod(0o755)
    done = subprocess.run([*RECORD, "./job"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Cannot start" in done.stderr


PREEMPTED = """
import os, torch
model = torch.nn.Linear(2, 2)
if resumed := os.path.exists("checkpoint"):
    model.load_state_dict(torch.load("checkpoint"))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6 if resumed else 4):
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
torch.save(model.state_dict(), "checkpoint")
"""


def test_a_requeued_job_starts_and_loses_nothing(warm_launcher, tmp_path):
    (tmp_path / "train.py").write_text(PREEMPTED)
    job = Job(recording=Recording(str(tmp_path / "record")))
    running = warm_launcher.start(script_command([str(tmp_path / "train.py")], 1), job, logs=tmp_path, cwd=tmp_path)
    while not running.done():
        time.sleep(0.05)
    (first,) = (tmp_path / "record").iterdir()
    content = first.read_bytes()
    subprocess.run([*RECORD, sys.executable, "train.py"], cwd=tmp_path, check=True)
    assert first.read_bytes() == content
    result = checking.report([tmp_path / "record"], Settings())
    assert (result.candidate.processes, result.candidate.steps, result.findings) == (1, 4, ())
    assert any("2 attempts" in notice for notice in result.notices)


def test_a_closed_pipe_under_a_message_leaves_the_exit_status_alone():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-c", "from samerun._core.messages import say; say('a')"], stderr=writer, env=BUFFERED
    )
    os.close(writer)
    assert done.returncode == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_remedy_that_cannot_be_told_of_costs_nothing(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(0.5))\n"
        "optimizer = torch.optim.SGD(net.parameters(), 0.1)\n"
        "for x in torch.utils.data.DataLoader(torch.ones(12, 2), 3):\n"
        "    net(x).sum().backward()\n"
        "    optimizer.step()\n"
        "print('finished')\n"
    )
    command = ["sh", "-c", '"$@" 2>/dev/full', "sh", *RUN, sys.executable, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=BUFFERED, stdout=subprocess.PIPE, text=True)
    assert (done.returncode, done.stdout) == (0, "finished\n")
