"""Whole studies of small real commands."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from samerun._core.jobs import Job
from samerun._driver.launch import parse_command
from samerun._driver.trials.executors import make_executor
from samerun._driver.trials.metrics import Metric
from samerun._driver.trials.runner import Runner
from samerun._driver.trials.setups import Setup, trial_seeds

REFERENCE, WORSE, ALIKE = (f"sh score.sh {{seed}} {shift}" for shift in ("0", "-0.01", "0.0"))
SEEDS = trial_seeds(20)


def calls():
    return Path("calls.txt").read_text().splitlines()


def prepend(line):
    Path("score.sh").write_text(f"{line}\n{Path('score.sh').read_text()}")


def runs(done, side, key):
    return [run[key] for run in done.json["sides"][side]["runs"]]


def test_a_real_gap_stops_the_study_early_whatever_runs_at_once(compare):
    done = compare(REFERENCE, WORSE)
    assert (done.code, done.json["format"], done.json["verdict"]) == (1, 1, "different")
    assert done.json["interval"][0] < -0.01 < done.json["interval"][1] < 0
    assert len(calls()) == 2 * done.json["runs"] <= 14
    assert "lower than the reference's" in done.out
    assert " left" in done.err
    parallel = compare(REFERENCE, WORSE, "--jobs", 3, "--store", "other")
    assert [parallel.json[key] for key in ("gap", "interval", "runs")] == [
        done.json[k] for k in ("gap", "interval", "runs")
    ]


def test_an_undecided_study_goes_on_from_its_stored_runs(compare):
    short = compare(REFERENCE, ALIKE, "--margin", 0.005, "--max-runs", 3)
    assert (short.code, short.json["verdict"], len(calls())) == (1, "undecided", 6)
    assert short.json["runs_needed"] >= 2
    assert compare(REFERENCE, ALIKE, "--max-runs", 3, "--no-require-proof").code == 0
    done = compare(REFERENCE, ALIKE, "--margin", 0.005)
    assert (done.code, done.json["verdict"]) == (0, "equivalent")
    assert "can miss a collapse" in done.out
    assert len(calls()) == len(set(calls())) == 2 * done.json["runs"]


def test_a_changed_command_or_script_is_not_mixed_with_old_runs(compare):
    compare(REFERENCE, ALIKE, "--max-runs", 2)
    other = compare(REFERENCE, WORSE, "--max-runs", 2)
    assert (runs(other, "reference", "reused"), runs(other, "candidate", "reused")) == ([True] * 2, [False] * 2)
    original = Path("score.sh").read_text()
    prepend("# edited")
    assert runs(compare(REFERENCE, WORSE, "--max-runs", 2), "reference", "reused") == [False] * 2
    Path("score.sh").write_text(original)
    assert runs(compare(REFERENCE, WORSE, "--max-runs", 2), "reference", "reused") == [True] * 2


def test_a_script_that_changes_during_the_study_stops_it(compare):
    prepend(f'[ "$1" = {SEEDS[1]} ] && echo "# edited" >> score.sh')
    done = compare(REFERENCE, WORSE)
    assert done.code == 2
    assert "score.sh changed during the study" in done.err


def test_what_a_python_run_imports_or_reads_counts_as_its_script(compare):
    Path("train.py").write_text(
        "import helper, random\nrandom.seed(0)\n"
        "print('accuracy', helper.BASE + float(open('c.json').read()) + random.random())"
    )
    for file, text, reused in [
        ("helper.py", "BASE = 0", False),
        ("unrelated.py", "x = 1", True),
        ("helper.py", "BASE = 10", False),
        ("c.json", "100", False),
    ]:
        if not Path("c.json").exists():
            Path("c.json").write_text("0")
        Path(file).write_text(text)
        done = compare("python train.py", "python train.py", "--max-runs", 2)
        assert runs(done, "candidate", "reused") == [reused] * 2
    first, second = runs(done, "candidate", "value")
    assert 110 < first != second
    assert done.json["gap"] == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_study_leaves_no_process_and_repeats_no_run(compare, number):
    prepend(f'[ "$1" = {SEEDS[2]} ] && [ ! -e pid ] && echo $$ > p && mv p pid && exec sleep 1000')
    arguments = ["--reference", REFERENCE, "--candidate", WORSE, "--metric", "accuracy"]
    entry = "import signal as s, samerun.cli as c; s.signal(s.SIGINT, s.default_int_handler); exit(c.main())"
    with subprocess.Popen([sys.executable, "-c", entry, "trials", *arguments]) as study:
        while not Path("pid").exists():
            assert study.poll() is None
            time.sleep(0.05)
        waiting = psutil.Process(int(Path("pid").read_text()))
        study.send_signal(number)
    waiting.wait(120)
    done = compare(REFERENCE, WORSE)
    assert runs(done, "candidate", "reused")[:3] == [True, True, False]
    assert (done.json["verdict"], done.json["sides"]["reference"]["failed"]) == ("different", 0)
    assert len(calls()) == len(set(calls()))


def test_crashed_and_nan_runs_are_counted(compare):
    prepend(
        f'case "$1 $2" in "{SEEDS[0]} 0.0") [ -e mended ] || {{ echo out of memory; exit 3; }};;\n'
        f'"{SEEDS[1]} 0.0") echo accuracy: nan; exit;; "{SEEDS[2]} 0.0") exit;; esac'
    )
    done = compare(REFERENCE, ALIKE, "--margin", 0.1, "--max-runs", 9)
    assert runs(done, "candidate", "status")[:4] == ["crashed", "nan", "no-metric", "ok"]
    assert [done.json[key] for key in ("verdict", "reason", "runs", "compared")] == [
        "undecided",
        "uneven-failures",
        9,
        6,
    ]
    assert "exited with 3: out of memory" in done.out
    Path("mended").touch()
    assert runs(compare(REFERENCE, ALIKE, "--max-runs", 2), "candidate", "status")[0] == "crashed"
    assert runs(compare(REFERENCE, ALIKE, "--max-runs", 2, "--retry-failed"), "candidate", "status")[0] == "ok"


def test_a_command_that_never_works_is_an_error_and_is_tried_afresh(compare):
    prepend("[ -e installed ] || { echo no such module; exit 1; }")
    done = compare(REFERENCE, WORSE)
    assert (done.code, done.json) == (2, False)
    assert "every run of the reference has crashed" in done.err
    assert "no such module" in done.err
    Path("installed").touch()
    assert compare(REFERENCE, WORSE).json["sides"]["reference"]["failed"] == 0


def test_a_hung_run_is_stopped(compare):
    assert "stopped after 0.05 seconds" in compare("sleep 1000", "sleep 1000", "--max-seconds", 0.05).err


def test_a_missing_metric_is_reported_after_one_run_which_is_then_reused(compare):
    done = compare(REFERENCE, WORSE, metric="f1")
    assert (done.code, len(calls())) == (2, 1)
    assert "`f1` never appeared. These did: `accuracy`" in done.err
    assert runs(compare(REFERENCE, WORSE), "reference", "reused")[:2] == [True, False]


def test_a_seed_that_changes_nothing(compare):
    done = compare("sh score.sh 1 0", "sh score.sh 1 -0.1")
    assert (done.code, done.json["reason"], done.json["interval"]) == (1, "seed-has-no-effect", [None, None])
    assert "the seed changes nothing" in done.out


def test_each_run_has_its_own_port_and_folder(compare):
    Path("train.py").write_text(
        "import json, os, sys\nassert not os.path.exists('logs/done')\nopen('logs/done', 'w').close()\n"
        "assert sys.argv[2:] == [os.environ['MASTER_PORT'], os.environ['SAMERUN_OUT'], '{out}']\n"
        "open('logs/m.csv', 'a').write(f'1,{int(sys.argv[1]) / 1e6}\\n')"
    )
    Path("logs").mkdir()
    Path("logs/m.csv").write_text("epoch,accuracy\n1,0.99\n")
    command = "python train.py {seed} {port} {out} {{out}}"
    done = compare(command, command, "--max-runs", 2, "--jobs", 2, "--take", "best")
    assert runs(done, "candidate", "value") == [seed / 1e6 for seed in SEEDS[:2]]
    assert [(file.name, file.read_text()) for file in Path("logs").iterdir()] == [("m.csv", "epoch,accuracy\n1,0.99\n")]


def test_another_program_s_metric_file_is_collected_but_never_shared(compare):
    plain = "sh -c 'echo accuracy=1{seed} > {out}/own.txt; echo accuracy=-{seed} >> m.txt'"
    assert compare(plain, plain).code == 2
    options = ["--max-runs", 2, "--take", "max", "--metric-file"]
    assert runs(compare(plain, plain, *options, "{out}/own.txt"), "candidate", "value")[1] == float(f"1{SEEDS[1]}")
    assert runs(compare(plain, plain, *options, "m.txt"), "candidate", "value")[1] == -SEEDS[1]
    assert "may hold another run's result" in compare(plain, plain, *options, "m.txt", "--jobs", 2, "--store", "s").err


def test_a_template_takes_the_seed_and_the_number_of_processes(trials):
    Path("c.txt").write_text("{seed} {8/n}")
    Path("train.py").write_text("seed, batch = map(int, open('c.txt').read().split())\nprint('score', seed + batch)")
    done = trials("-n", 2, "--template", "c.txt", "--metric", "score", "--max-runs", 2, "train.py")
    assert (runs(done, "candidate", "value"), done.json["gap"]) == ([seed + 4 for seed in SEEDS[:2]], -4)
    assert "train.py (2 processes)" in done.out


def test_a_setup_s_job_is_installed_and_keeps_its_runs_apart(project):
    Path("bonus.py").write_text("import random\nrandom.seed(0)\nprint('bonus', random.random())")
    setups = [Setup("fixed", parse_command("python bonus.py"), Job(reseed=seed)) for seed in (1, 2)]
    with Runner(Metric("bonus"), make_executor(setups)) as runner:
        outcomes = [runner.run(setups[index], 7) for index in (0, 1, 0)]
        with Runner(Metric("bonus"), make_executor(setups)) as other, pytest.raises(Exception, match="another study"):
            other.run(setups[0], 7)
    assert [run.stored for run in outcomes] == [False, False, True]
    assert outcomes[0].value == outcomes[2].value != outcomes[1].value
    (outcomes[0].folder / "run.json").write_text(json.dumps({"seconds": "damaged"}))
    with Runner(Metric("bonus"), make_executor(setups)) as runner:
        assert not runner.run(setups[0], 7).stored


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-runs", 1], "2 or more"),
        (["--margin", 0], "above 0"),
        (["--jobs", 0], "--jobs must be 1 or more"),
        (["--slurm", "partition"], "NAME=VALUE"),
        (["--slurm", "partition=a"], "--on slurm"),
        (["--store", "score.sh/x"], "cannot store runs"),
        (["--template", "nowhere.yaml"], "cannot read"),
    ],
)
def test_bad_flags_are_refused_before_any_run(compare, arguments, message):
    done = compare(REFERENCE, WORSE, *arguments)
    assert (done.code, message in done.err, Path("calls.txt").exists()) == (2, True, False)
