"""Findings as they arrive, the report so far, fixes that were tried, and samerun's own failures."""

import json
import signal
import subprocess
import sys
import threading

import pytest
from programs import program
from verdicts import alarms, part

from samerun._core.errors import OWN_FAILURE, SamerunError
from samerun._driver import checking
from samerun._driver.launch import script_command
from samerun._driver.report.terminal import to_text
from samerun._driver.settings import Settings

ONE_ORDER = {"epoch": "sampler.set_epoch(epoch * (world == 1))"}
IS_REPLAYED = "'samerun._agent.replay' in sys.modules"


@pytest.fixture
def interrupt(warm_launcher, tmp_path, monkeypatch):
    """Checks the standard program, and interrupts that once `when` holds of a line of progress."""
    monkeypatch.chdir(tmp_path)

    def run(when, **parts):
        (tmp_path / "train.py").write_text(program(**parts))
        commands, event = [script_command(["train.py"], n) for n in (1, 2)], threading.Event()
        progress = lambda text, share: event.set() if when(text) else None  # noqa: E731
        return checking.check(*commands, Settings(), progress, warm_launcher, interrupted=event)

    return run


def test_ctrl_c_gives_the_report_so_far(tmp_path):
    (tmp_path / "train.py").write_text(program(**ONE_ORDER, end=f"{IS_REPLAYED} and __import__('time').sleep(300)"))
    command = [sys.executable, "-m", "samerun", "check", "-n", "2", "--json", "out.json", "train.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL), **pipes) as check:
        early = "".join(iter(lambda: "" if "replaying" in (line := check.stderr.readline()) else line, ""))
        check.send_signal(signal.SIGINT)
        report = check.stdout.read()
    assert "error[repeated-order]" in early and "train.py:" in early
    assert check.returncode == 130 and "error[repeated-order]" in report and "report so far" in report
    rows = {row["part"]: row["status"] for row in json.loads((tmp_path / "out.json").read_text())["coverage"]}
    assert (rows["data"], rows["step"]) == ("different", "unverified")


def test_an_interrupt_while_observing_accuses_nothing(interrupt):
    slow = "optimizer.step()\n__import__('time').sleep(0.1 + 0.2 * rank)"
    result = interrupt(lambda text: "candidate at step" in text and int(text.rpartition(" ")[2]) > 4, step=slow)
    assert (result.verdict, alarms(result), result.candidate.ending) == ("unproven", [], "stopped"), to_text(result)


def test_a_check_that_left_its_last_experiment_out_is_no_proof(interrupt):
    halves = "optimizer.zero_grad()\nloss.backward()\nif world == 1:\n    (0 * model(x).sum()).backward()"
    result = interrupt(lambda text: "other micro-batches" in text, backward=halves)
    assert result.verdict == "unproven" and "interrupted" in part(result, "step").reason, to_text(result)


def test_a_time_limit_before_the_first_step_says_so(check_script):
    with pytest.raises(SamerunError, match=r"Nothing is known yet: the check reached its --time-limit of 0\.01 s"):
        check_script(program(seed="__import__('time').sleep(300)"), time_limit=0.01)


def test_only_a_fix_that_was_seen_to_work_is_marked_as_tried(check_script):
    held_out = """
        model.eval()
        with torch.no_grad():
            for x in DataLoader(held_x, 9, sampler=DistributedSampler(held_x, shuffle=False)):
                score = net(x).mean()
        model.train()
        print(f"score {score:.5f}")
    """
    optimizer = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.4 * world)"
    result = check_script(program(**ONE_ORDER, optimizer=optimizer, end=held_out), try_fixes=True)
    tried = {finding.code: finding.tried for finding in result.findings}
    assert tried == {"repeated-order": True, "optimizer-mismatch": True, "partial-evaluation": False}
    assert to_text(result).count("fix: (untested) ") == 1


def test_a_replay_that_fails_is_samerun_s_fault(check_script):
    result = check_script(program(end=f"assert not {IS_REPLAYED}, 'a long message ' * 30 + 'to its end'"))
    notice = " ".join(result.notices)
    assert result.verdict == "unproven" and "samerun's replay of the reference failed" in part(result, "step").reason
    assert OWN_FAILURE in notice and "Traceback" in notice and "to its end" in notice


@pytest.mark.parametrize("is_own", [True, False])
def test_so_is_a_stand_in_that_fails(check_script, is_own):
    broken = "from samerun._agent.emulation.gpu import devices\nX.cuda()\ndevices._pretend = None\nX.cuda()"
    with pytest.raises(SamerunError) as raised:
        check_script(program(dataset=broken if is_own else "X.cuda() @ X.cuda()"))
    assert (OWN_FAILURE in str(raised.value)) == ("emulation/gpu" in str(raised.value)) == is_own
