"""Whole checks and bisections over git revisions."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
from programs import program
from projects import TRAIN, recipe, snapshot, write

from samerun._core.errors import SamerunError
from samerun._driver.api import Checker
from samerun._driver.bisecting.bisection import Listener, bisect
from samerun._driver.launch import script_command
from samerun._driver.report import bisection as report
from samerun._driver.settings import Settings
from samerun.cli import main

BROKEN = "raise ImportError('half done')"


def history(project, *recipes):
    """A commit for each, with the subjects 0, 1, ..."""
    texts = (recipe(one, number) if isinstance(one, float) else one for number, one in enumerate(recipes))
    return [project.commit(str(n), {"train.py": TRAIN, "recipe.py": text}) for n, text in enumerate(texts)]


def titles(versions):
    return [version.title or version.name for version in versions]


def answers(found):
    return [(step.candidate.title, step.answer) for step in found.steps]


@pytest.fixture
def hunt(warm_launcher):
    def run(good, bad=None, listener=None, n=1, **settings):
        command = script_command(["train.py"], n, is_here=False)
        return bisect(command, good, bad, Settings(**settings), listener, warm_launcher)

    return run


def stopping_after(last):
    def checked(number, step):
        if number == last:
            raise KeyboardInterrupt

    return Listener(checked=checked)


def test_check_shows_a_revisions_line_after_its_checkout_is_gone(project, warm_launcher, tmp_path):
    old, new, _ = history(project, 1.0, 0.5, BROKEN)
    write(project.folder, {"train.py": None})
    (scratch := tmp_path / "scratch").mkdir()
    before = snapshot(project.folder)
    found = Checker(warm_launcher).check("train.py", reference_rev=old, candidate_rev=new, scratch=scratch)
    assert [finding.code for finding in found.findings] == ["objective-mismatch"]
    assert f"--> {new[:7]}:recipe.py:5" in str(found)
    assert "huber_loss(out, y, delta=0.5)" in str(found)
    assert "uncommitted changes" in found.notices[-1]
    assert str(scratch) not in found.to_json()
    assert not list(scratch.iterdir())
    assert snapshot(project.folder) == before


def test_it_skips_what_does_not_run_and_resumes(project, hunt, journals):
    """From the records alone, which is quick, and proves nothing."""
    history(project, 1.0)
    scripts = TRAIN, BROKEN, f"{TRAIN}# Again", TRAIN.replace("(rows, 4)", "(rows, 2)")
    commits = [project.commit(str(number), {"train.py": script}) for number, script in enumerate(scripts)]
    before = snapshot(project.folder)
    with pytest.raises(KeyboardInterrupt):
        hunt(commits[0], listener=stopping_after(1), replay=False)
    found = hunt(commits[0], replay=False)
    assert answers(found) == [("3", "different"), ("1", "skipped"), ("2", "alike"), ("3", "different")]
    assert [step.is_resumed for step in found.steps] == [True, False, False, False]
    assert "ImportError: half done" in found.steps[1].detail
    assert (titles(found.suspects), titles(found.pair), found.is_proved) == (["3"], ["2", "3"], False)
    document = json.loads(report.to_json(found))
    assert (document["verdict"], document["change"]["id"]) == ("found", commits[3])
    assert document["check"]["findings"][0]["location"]["file"] == "train.py"
    assert "is the first commit that trains differently" in report.to_markdown(found)
    assert snapshot(project.folder) == before
    assert not list(journals.iterdir())


@pytest.mark.thorough
def test_two_ends_that_train_the_same_get_one_message(project, hunt):
    old, new = history(project, 1.0, 1.0)
    with pytest.raises(SamerunError, match=f"^The two ends do not differ: {old[:7]} and {new[:7]} were proved"):
        hunt(old)


def test_two_ends_with_no_difference_in_sight_get_one_message(project, hunt):
    with pytest.raises(SamerunError, match=r"^The two ends do not differ in what could be compared: .*--no-replay"):
        hunt(history(project, 1.0, 1.0)[0], replay=False)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bisect train.py", "--good is missing"),
        ("bisect --good HEAD", "nothing to run"),
        ("bisect --good v9 train.py", "'v9' is not a revision"),
        ("bisect --good HEAD~ --bad=--all train.py", "'--all' is not a revision"),
        ("bisect --good HEAD:train.py train.py", "is not a revision"),
        ("bisect --good ^HEAD train.py", "is not a revision"),
        ("bisect --good HEAD~..HEAD train.py", "is not a revision"),
        ("bisect --good '' train.py", "is not a revision"),
        ("bisect --good main train.py", "The two ends do not differ: both are"),
        ("bisect --good HEAD~ -n 2 python train.py", "-n takes the script itself"),
        ("bisect --package 'a b' --good 1 train.py", "--package takes a name"),
        ("check --reference-rev v9 train.py", "'v9' is not a revision"),
        ("check --reference-rev HEAD~ other.py", "has no other.py"),
        ("check --reference-rev HEAD~ -n 0 train.py", "1 or more"),
        ("check --diff --reference-rev HEAD~ --candidate-rev HEAD train.py", "--diff patches the working tree"),
    ],
)
def test_a_mistake_gets_one_message(project, capsys, line, message):
    history(project, 1.0, 0.5)
    assert main(shlex.split(line)) == 2
    output, error = capsys.readouterr()
    assert (output, error.count("samerun: error: ")) == ("", 1)
    assert message in error.splitlines()[-1]


def test_revisions_need_a_repository(tmp_path, monkeypatch, hunt):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(SamerunError, match="Revisions need a git repository"):
        hunt("HEAD")


@pytest.mark.thorough
def test_a_planted_commit_among_thirty_takes_seven_checks(project, hunt):
    found = hunt(history(project, *[1.0] * 19, *[0.5] * 12)[0])
    assert (titles(found.suspects), titles(found.pair)) == (["19"], ["18", "19"])
    assert len(found.steps) <= 7
    assert found.is_proved


@pytest.mark.thorough
def test_the_good_end_may_be_the_newer(project, hunt):
    commits = history(project, 0.5, 0.5, 1.0, 1.0)
    found = hunt(commits[3], commits[0])
    assert (titles(found.suspects), titles(found.pair), found.is_repair) == (["2"], ["2", "1"], True)


@pytest.mark.thorough
def test_skips_beside_the_change_leave_a_range(project, hunt):
    found = hunt(history(project, 1.0, 1.0, BROKEN, 0.5)[0])
    assert (found.verdict, titles(found.suspects), titles(found.pair)) == ("range", ["2", "3"], ["1", "3"])
    assert "one of 2 commits" in report.conclusion(found)


@pytest.mark.thorough
def test_an_uncommitted_change_is_the_last_suspect(project, hunt):
    commits = history(project, 1.0, 1.0)
    write(project.folder, {"recipe.py": recipe(0.5)})
    assert titles(hunt(commits[0]).suspects) == ["the working tree"]


@pytest.mark.thorough
def test_a_branch_that_began_before_the_good_end_is_compared_with_its_own_start(project, hunt):
    """Each of its commits lacks the good end's learning rate, and would differ for that."""
    history(project, 1.0)
    project.git("branch", "feature")
    good = project.commit("Tune", {"train.py": TRAIN.replace("lr=0.1", "lr=0.3")})
    project.git("switch", "feature")
    for subject, delta in (("Harmless", 1.0), ("Planted", 0.5), ("Later", 0.5)):
        project.commit(subject, {"recipe.py": recipe(delta, subject)})
    project.git("switch", "main")
    project.git("merge", "feature", "-m", "Merge")
    found = hunt(good)
    assert (titles(found.suspects), titles(found.pair)) == (["Planted"], ["Harmless", "Planted"])
    assert "(Merge) merged" in found.notices[0]


@pytest.mark.thorough
def test_ends_on_two_branches_are_searched_from_where_they_part(project, hunt):
    commits = history(project, 1.0, 0.5, 0.5)
    project.git("switch", "-c", "release", commits[0])
    assert titles(hunt(project.commit("Release"), "main").suspects) == ["1"]


@pytest.mark.thorough
def test_a_fault_that_every_commit_has_is_no_change(project, hunt):
    def script(delta, remark):
        loss = f"loss = F.huber_loss(model(x)[:, 0], y.float(), delta={delta})  # {remark}"
        return {"train.py": program(dataset="dataset = TensorDataset(X[:48], Y[:48])", loss=loss, **unsharded)}

    unsharded = {"loader": "loader = DataLoader(dataset, batch)", "epoch": "pass"}
    commits = [project.commit(str(number), script(delta, number)) for number, delta in enumerate([1.0, 1.0, 0.5])]
    found = hunt(commits[0], n=2)
    assert (titles(found.suspects), found.is_proved) == (["2"], False)
    assert "duplicate-samples by itself" in found.notices[-1]


@pytest.mark.thorough
def test_a_script_that_differs_from_itself_blames_no_commit(project, hunt):
    """It tells the sides apart by the name of its log, where a real one would go by the clock."""
    script = "import os\n" + TRAIN.replace("(rows, 4)", "(rows, 2 if 'candidate' in os.readlink('/dev/fd/1') else 4)")
    commits = [project.commit(name, {"train.py": script, "recipe.py": recipe(remark=name)}) for name in "ab"]
    with pytest.raises(SamerunError, match="differently from itself"):
        hunt(commits[0])


@pytest.mark.thorough
@pytest.mark.parametrize("change", ["script", "data", "variable", "setting", "tracked file"])
def test_stored_checks_are_only_used_for_the_same_runs(project, hunt, monkeypatch, change):
    commits = [project.commit(str(delta), {"recipe.py": recipe(delta)}) for delta in (1.0, 0.5)]
    write(project.folder, {"train.py": f"{TRAIN}open('data/rows.txt').read()", "data/rows.txt": "a"})
    with pytest.raises(KeyboardInterrupt):
        hunt(*commits, stopping_after(1))
    edits = {"script": {"train.py": TRAIN}, "data": {"data/rows.txt": "b"}, "tracked file": {"recipe.py": BROKEN}}
    write(project.folder, {"log.txt": "", **edits.get(change, {})})
    if change == "variable":
        monkeypatch.setenv("SCALE", "2")
    seen = []

    def checked(number, step):
        seen.append(step.is_resumed)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hunt(*commits, Listener(checked=checked, say=print), replay_steps=2 if change == "setting" else 3)
    assert seen == [change == "tracked file"]


@pytest.mark.thorough
def test_a_script_that_is_edited_meanwhile_stops_it(project, hunt):
    commits = [project.commit(str(n), {"recipe.py": recipe(delta, n)}) for n, delta in enumerate([1.0, 1.0, 0.5])]
    write(project.folder, {"train.py": TRAIN})
    editing = Listener(checked=lambda number, step: write(project.folder, {"train.py": f"{TRAIN}# Edited"}))
    with pytest.raises(SamerunError, match=r"train\.py changed during the bisection"):
        hunt(commits[0], listener=editing)


@pytest.mark.thorough
def test_the_command_goes_on_after_a_kill_and_leaves_nothing(project, tmp_path):
    commits = history(project, 1.0, 1.0, 0.5)
    (scratch := tmp_path / "scratch").mkdir()
    flags = ["--scratch", scratch, "--json", "../found.json", "--html", "../found.html", "--good", commits[0]]
    command = [sys.executable, "-m", "samerun", "bisect", *flags, "train.py"]
    env = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as first:
        assert any("check 2, " in line for line in first.stderr)
        first.send_signal(signal.SIGKILL)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "resuming, with 1 check already made" in done.stderr
    assert f"found: {commits[2][:7]} (2) is the first commit" in done.stdout
    assert json.loads((tmp_path / "found.json").read_text())["steps"][0]["resumed"]
    assert "is the first commit" in (tmp_path / "found.html").read_text()
    assert not list(scratch.iterdir())


@pytest.mark.thorough
def test_a_framework_that_is_the_project_is_not_taken_from_a_warm_interpreter(project, warm_launcher, monkeypatch):
    """A warm interpreter imports a library of this name before it knows of any revision."""
    script = TRAIN.replace("from recipe", "from timm")
    commits = [project.commit(str(one), {"src/timm.py": recipe(one), "train.py": script}) for one in (1.0, 0.5)]
    write(project.folder.parent, {"site/sitecustomize.py": f"import sys\nsys.path.append('{project.folder}/src')"})
    monkeypatch.setenv("PYTHONPATH", str(project.folder.parent / "site"))
    assert Checker(warm_launcher).check("train.py", reference_rev=commits[0]).verdict == "different"


@pytest.mark.thorough
def test_a_shrunk_model_from_a_folder_is_one_model_at_every_revision(project, warm_launcher):
    script = """
        import torch, transformers
        model = transformers.AutoModelForCausalLM.from_pretrained("base")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for ids in torch.utils.data.DataLoader(torch.arange(32).view(4, 8), 2):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
    """
    project.commit("Start", {"train.py": script})
    write(project.folder, {"base/config.json": '{"model_type": "gpt2", "vocab_size": 64}'})
    assert Checker(warm_launcher).check("train.py", reference_rev="HEAD", shrink=True).verdict == "same"
