"""When stored runs are used again, and what the store gives away."""

import hashlib
import json
import os
import random
import stat
import sys
import time
from pathlib import Path

import pytest

from samerun._agent.trials import watch
from samerun._driver.launch import parse_command
from samerun._driver.trials import privacy
from samerun._driver.trials.dependencies import was_cut_short
from samerun._driver.trials.executors import make_executor
from samerun._driver.trials.fingerprints import inherited, variable_digests
from samerun._driver.trials.metrics import Metric
from samerun._driver.trials.privacy import Hider
from samerun._driver.trials.runner import Runner, RunOptions
from samerun._driver.trials.setups import Setup

# A project in /tmp/project, with the store that the first release wrote there.
FORMAT_1 = json.loads((Path(__file__).parent / "data" / "format-1-project.json").read_text())


@pytest.fixture
def outside(tmp_path_factory):
    return tmp_path_factory.mktemp("outside")


@pytest.fixture
def run(project):
    """One run of a command, by a study of its own: the value, and what made a stored run out of date."""

    def once(command, **options):
        setup = Setup("side", lambda seed: parse_command(command, seed=seed))
        with Runner(Metric("score"), make_executor([setup]), RunOptions(**options)) as runner:
            outcome = runner.run(setup, 1)
        assert outcome.status == "ok", outcome.detail
        return outcome.value, "stored" if outcome.stored else runner.outdated_by

    return once


def write(path, text):
    """A moment before any run that follows, so that it is not taken for that run's own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(str(text))
    time.sleep(0.02)


def test_a_change_in_a_file_a_library_or_a_variable_makes_a_run_again(run, outside, monkeypatch):
    library, data, extra = outside / "site-packages/lib/part.py", outside / "data.txt", outside / "more/1.txt"
    write(library, "VALUE = 1"), write(data, 10), write(extra, 0)
    monkeypatch.setenv("PYTHONPATH", str(library.parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("TEMP", "100")
    Path("train.py").write_text(
        "import glob, os, sys, lib.part\nhome = sys.argv[1][::-1]\n"
        "files = [home + '/data.txt', *glob.glob(home + '/more/*')]\n"
        "print('score', lib.part.VALUE + int(os.environ['TEMP']) + sum(int(open(f).read()) for f in files))"
    )
    command = f"python train.py {str(outside)[::-1]}"
    assert run(command) == (111, None)
    write(outside / "unread.txt", 5), write(outside / "site-packages/other/__init__.py", ""), write(Path("x.txt"), 1)
    monkeypatch.setenv("SSH_TTY", "/dev/pts/99")
    assert run(command) == (111, "stored")
    write(data, 20)
    assert run(command, reuse_anyway=True) == (111, "stored")
    assert run(command) == (121, str(data))
    write(library, "VALUE = 2 ")
    assert run(command) == (122, f"{library.parent}/")
    write(extra.with_name("2.txt"), 1000)
    assert run(command) == (1122, f"{extra.parent}/")
    monkeypatch.setenv("TEMP", "200")
    assert run(command) == (1222, "$TEMP")
    monkeypatch.setenv("TEMP", "100")
    assert run(command) == (1122, "stored")


def test_what_another_program_reads_is_found_by_its_name(run, outside):
    write(outside / "a", 1), write(outside / "set/part/b", 2), write(Path("old.txt"), "")
    Path("a.sh").write_text(f'read a < {outside}/a; read b < "$1"/part/b\n[ -e more.cfg ] && a=9\necho "score $a$b"')
    command = f"sh a.sh {outside}/set"
    assert [run(command), run(command)] == [(12, None), (12, "stored")]
    write(outside / "a", 3)
    assert run(command) == (32, f"{outside}/a")
    write(outside / "set/part/b", 44)
    assert run(command) == (344, f"{outside}/set/")
    write(Path("more.cfg"), "")
    assert run(command) == (944, str(Path("more.cfg").absolute()))


def test_a_large_data_set_is_noted_by_its_folders_and_a_checkpoint_although_it_is_replaced(run, outside):
    names = [outside / f"set/{index}" for index in range(watch._MOST_DATA_FILES + 20)]
    names[0].parent.mkdir()
    for name in names:
        name.write_text("1")
    write(Path("last.ckpt"), 0)
    Path("train.py").write_text(
        "import tempfile\n"
        f"total = sum(int(open({str(outside)!r} + '/set/%d' % i).read()) for i in range({len(names)}))\n"
        "total += int(open('last.ckpt').read())\nopen('last.ckpt', 'w').write('7')\n"
        "with tempfile.NamedTemporaryFile() as own:\n    open(own.name).read()\nprint('score', total)"
    )
    assert [run("python train.py"), run("python train.py")] == [(520, None), (520, "stored")]
    write(names[-1], 2)
    assert run("python train.py") == (521, f"{outside}/set/")
    write(Path("last.ckpt"), 100)
    assert run("python train.py") == (621, str(Path("last.ckpt").absolute()))


def test_a_library_that_is_replaced_between_two_runs_stops_the_study(project, outside):
    write(library := outside / "site-packages/lib.py", "VALUE = 1")
    setup = Setup("side", parse_command(f"PYTHONPATH={library.parent} python -c 'import lib; print(\"score 1\")'"))
    with Runner(Metric("score"), make_executor([setup])) as runner:
        runner.run(setup, 1)
        write(library, "VALUE = 22")
        with pytest.raises(Exception, match=r"lib\.py changed during the study"):
            runner.run(setup, 2)


def test_which_variables_count():
    def digests(**variables):
        return variable_digests(inherited(variables), "salt")

    assert digests(CUDA_VISIBLE_DEVICES="0,1", PATH="a:b:a", TMUX="1") == digests(
        CUDA_VISIBLE_DEVICES="3,2", PATH="a:b"
    )
    assert digests(CUDA_VISIBLE_DEVICES="0,1") != digests(CUDA_VISIBLE_DEVICES="0")
    assert len(digests(WINDOW="1", COLOR_JITTER="1", PROMPT="1", CI_LEVEL="1", RAY_BATCH="1", TERM_WEIGHT="1")) == 6


def test_a_run_that_was_ended_from_outside_is_not_kept_as_a_crash():
    ended = ["it was killed by signal 15 (Terminated)", "rank 1 exited with 137:\nx", "it was stopped after 5 seconds"]
    own = ["it exited with 1:\nit exited with 143", "it was killed by signal 11 (x)", "it was stopped after 10 seconds"]
    assert [was_cut_short(crash, 10) for crash in ended + own] == [True] * 3 + [False] * 3


def everything_in(folder):
    paths = [folder, *folder.rglob("*")]
    assert [path for path in paths if not path.is_symlink() and stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    return b"".join(path.read_bytes().replace(b"\0", b"") for path in paths if path.is_file())


def test_no_secret_reaches_the_store_or_a_report_and_no_metric_is_lost_to_that(trials, monkeypatch):
    monkeypatch.setenv("SERVICE_PASSWORD", "made-up-1")
    Path("c.yaml").write_text("seed: {seed}\napi_key: made-up-2\n", encoding="utf-16")
    Path("train.py").write_text(
        "import json, os, sys\nconfig = open('c.yaml', encoding='utf-16').read()\nseed = int(config.split()[1])\n"
        "said = [os.environ['SERVICE_PASSWORD'], config.split()[-1], *sys.argv, os.environ['HF_TOKEN']]\nprint(*said)\n"
        "json.dump({'password': sys.argv[2], 'vocabulary': {'token': 'a1b2c3d4e5f6g7'}}, open('args.json', 'w'))\n"
        "print(f'token_acc: 0.8431234567{seed}')\nif seed > 20000 and 'fail' in said:\n    sys.exit(said[0])"
    )
    command = "HF_TOKEN=made-up-3 python train.py --password made-up-4 https://me:made-up-5@localhost/x --key token_acc"
    flags = ["--metric", "token_acc", "--max-runs", 2, "--template", "c.yaml", "--format", "markdown"]
    done = trials("--reference", command, "--candidate", f"{command} fail", *flags)
    assert [run["value"] for run in done.json["sides"]["candidate"]["runs"]] == [0.843123456710007, None]
    assert "--password ***" in done.json["sides"]["reference"]["setup"]
    assert "made-up" not in done.out + done.err + json.dumps(done.json)
    stored = everything_in(Path(".samerun/trials"))
    assert (b"made-up" in stored, b"a1b2c3d4e5f6g7" in stored) == (False, True)


def test_a_table_s_secrets_stay_out_of_its_report(trials):
    Path("runs.csv").write_text("setup,seed,f1\nrun --api-key=made-up,1,0.5\nnew,1,0.6\n")
    done = trials("--results", "runs.csv")
    assert "--api-key=***" in done.out
    assert "made-up" not in done.out + json.dumps(done.json)


def test_a_long_log_loses_the_same_secrets_as_a_short_one(tmp_path, monkeypatch):
    monkeypatch.setattr(privacy, "_BLOCK", 5000), monkeypatch.setattr(privacy, "_SMALL", 1000)
    rng, hider = random.Random(0), Hider(["train --password 654321"])
    rare = ["token: 12", "token: 1234567", "echo 654321", "loss 0.96543217", "hf_" + "a1" * 12, "secret=", "secret=77"]
    rare += ["-----BEGIN PRIVATE KEY-----\n" + "abcd\n" * 50 + "-----END PRIVATE KEY-----", "\udcff"]
    lines = [rng.choice(rare) if rng.random() < 0.01 else f"step {i} loss {rng.random()}" for i in range(6000)]
    (log := tmp_path / "0.log").write_bytes(os.fsencode(text := "\n".join(lines)))
    hider.log(log)
    assert os.fsdecode(log.read_bytes()) == hider.text(text) != text
    assert "loss 0.96543217" in hider.text(text)


def test_a_folder_with_other_things_in_it_keeps_its_permissions(run, project):
    project.chmod(0o755)
    run("echo score 1", store=project)
    [ours] = project.glob("side-*")
    assert stat.S_IMODE(project.stat().st_mode) == 0o755
    assert b"score 1" in everything_in(ours)


def format_1_folder(name, cwd):
    command = ["python", "train.py", "1", "--password", "made-up-word"]
    template = {f"{cwd}/c.yaml": FORMAT_1["c.yaml"].replace("{seed}", "1")}
    sources = {f"{cwd}/train.py": hashlib.sha256(FORMAT_1["train.py"].encode()).hexdigest()[:24]}
    identity = [command, {}, None, {}, False, True, template, str(cwd), sources, name, "0.1.0"]
    return f"store/{name}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:12]}/"


@pytest.mark.skipif(sys.platform != "linux", reason="/tmp is a link elsewhere")
def test_a_store_of_format_1_is_used_and_made_private(compare, project):
    moves = {
        format_1_folder(side, "/tmp/project"): format_1_folder(side, project) for side in ("reference", "candidate")
    }
    for name, text in FORMAT_1.items():
        for old, new in moves.items():
            name = name.replace(old, new)
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text.replace("/tmp/project", str(project)))
    command = "python train.py {seed} --password made-up-word"
    done = compare(command, command, "--template", "c.yaml", "--store", "store", "--max-runs", 3)
    runs = [(run["value"], run["reused"]) for run in done.json["sides"]["candidate"]["runs"]]
    assert runs == [(0.10007, True), (0.20014, True), (0.30021, False)]
    assert "stored by an earlier samerun" in done.out
    assert b"made-up" not in everything_in(project / "store")
