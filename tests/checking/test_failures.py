"""Runs that give nothing to judge end in one clear error, and leave nothing behind."""

import psutil
import pytest
from programs import PARTS, lines, program
from verdicts import assert_names

from samerun._core.errors import SamerunError


def failure(check_script, timeout=120, **parts):
    with pytest.raises(SamerunError) as raised:
        check_script(program(**parts), timeout=timeout)
    return str(raised.value)


def test_a_crash_shows_the_failing_ranks_own_traceback(check_script):
    message = failure(check_script, end="if rank == 1:\n    {}['label']")
    assert "rank 1 raised KeyError at train.py:" in message
    assert "KeyError: 'label'" in message
    assert "samerun/" not in message.partition("Traceback")[2]
    assert "peer" not in message


def test_a_crash_before_torch_is_imported_shows_the_output(check_script):
    with pytest.raises(SamerunError, match=r"(?s)The reference .* failed.*No module named 'absent'"):
        check_script("import absent")


def test_a_script_that_takes_no_step(check_script):
    assert "20 backward passes, but ended without a step" in failure(check_script, step="pass")


def test_a_killed_rank_is_named_with_its_last_line(check_script):
    message = failure(check_script, end="if rank == 1:\n    os.kill(os.getpid(), 9)")
    assert "rank 1 was ended by SIGKILL" in message
    assert "train.py:" in message


def test_a_hang_ends_at_the_timeout_and_shows_where_each_rank_waits(check_script, tmp_path):
    check_script(program(), replay=False)  # So that the time-out need not cover importing torch.
    end = "if rank == 1:\n    import time; time.sleep(600)\ndist.barrier()"
    message = failure(check_script, timeout=8, end=end)
    sleeping = 1 + (tmp_path / "train.py").read_text().splitlines().index("        import time; time.sleep(600)")
    assert f"rank 0 was waiting in barrier at train.py:{sleeping + 1}" in message
    assert f"train.py:{sleeping} in <module>" in message
    assert not [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(tmp_path)][1:]


def test_a_deadlock_that_a_finding_explains_is_a_result(check_script):
    result = check_script(program(end="if rank == 0:\n    dist.all_reduce(torch.ones(()))"), replay=False)
    assert_names(result, "uneven-steps", "all_reduce")
    assert result.candidate.ending in ("hung", "crashed")


def test_a_group_outlives_its_model_so_that_freeing_the_model_cannot_deadlock(check_script):
    ending = """
    import weakref
    group = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    del model, optimizer, scheduler, loss
    assert group() is not None
    """
    assert check_script(lines(program(), ending), replay=False).candidate.ending == "finished"


def test_the_script_cannot_touch_the_users_files_or_the_other_sides(check_script, tmp_path):
    (tmp_path / "best.pt").write_text("precious")
    seed = lines(PARTS["seed"], "assert open('best.pt').read() == 'precious'\ndist.barrier()")
    assert check_script(program(seed=seed, end="torch.save(net.state_dict(), 'best.pt')")).verdict == "same"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.pt", "train.py"]
    assert (tmp_path / "best.pt").read_text() == "precious"
