"""The contract, through the real command."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from programs import program

SAMERUN = [sys.executable, "-m", "samerun"]


def samerun(folder, *arguments):
    return subprocess.run([*SAMERUN, *arguments], cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["check", "-n", "2", "absent.py"], "absent.py"),
        (["check", "-n", "4", "train.py", "{30/n}"], "{30/n}"),
        (["report", "."], "holds no record"),
    ],
)
def test_bad_input_is_exit_2_with_one_message(tmp_path, arguments, says):
    (tmp_path / "train.py").touch()
    done = samerun(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert says in done.stderr
    assert "Traceback" not in done.stderr


def test_a_finding_is_exit_1_until_a_comment_accepts_it_and_report_needs_no_torch(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(program(epoch="pass"))
    assert samerun(tmp_path, "check", "--keep", "kept", "--json", "out.json", "-n", "2", "train.py").returncode == 1
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["format"], result["verdict"]) == (1, "different")
    assert result["findings"][0]["location"]["file"] == "train.py"

    script.write_text(script.read_text().replace("in loader:", "in loader:  # samerun: accept[repeated-order]"))
    (tmp_path / "torch.py").write_text("raise ImportError")
    records = ["kept/reference", "kept/candidate"]
    assert samerun(tmp_path, "report", *records).returncode == 0
    assert samerun(tmp_path, "report", "--require-proof", *records).returncode == 1
    next(tmp_path.glob("kept/candidate/*.samerun")).unlink()
    assert samerun(tmp_path, "report", *records).returncode == 1
    assert samerun(tmp_path, "report", "--no-require-proof", *records).returncode == 0


def test_ctrl_c_leaves_no_process_and_no_file(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "train.py").write_text("import time\nprint('started', flush=True)\ntime.sleep(600)")
    # A shell's background job ignores the signal, and passes that on unless a handler is set.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*SAMERUN, "check", "--scratch", "scratch", "-n", "2", "train.py"], cwd=tmp_path)
    while sum("started" in log.read_text() for log in tmp_path.rglob("*.log")) < 3:
        assert process.poll() is None
        time.sleep(0.1)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    assert psutil.wait_procs(children, timeout=30)[1] == []
    assert list((tmp_path / "scratch").iterdir()) == []
