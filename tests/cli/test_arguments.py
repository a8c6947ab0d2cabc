import random
import shlex
import sys

import pytest

from samerun._driver.settings import Settings
from samerun.cli import app, main
from samerun.cli.flags import settings_from
from samerun.cli.sides import given_command

THEIRS = [
    *shlex.split("--help -h --version --json x -n 3 -m -- - --fix --no-replay --accept=a -o check @file -1"),
    *("", "a b", "[1, 2]", '{"a": 1}', "${x}", "A=1", "it's", "|"),
]


def parse(arguments):
    call = app.parse(arguments)
    return {"words": call.args, **call.keywords}


def commands(line, **options):
    given = parse(shlex.split(line))
    return given["sides"].commands(given["words"], **options)


@pytest.mark.parametrize(
    ("ours", "start"),
    [
        ("check -n 2 --no-replay", "train.py"),
        ("check --fix --accept a --template=b -n 2", "-m package.train"),
        ("check -n 2 --json train.json --", "train.py"),
        ("record -o out --", "torchrun"),
        ("run --fix", "python"),
    ],
)
def test_all_that_follows_the_script_is_its_own(ours, start):
    ours, start = ours.split(), start.split()
    alone = parse(ours + start)
    generator = random.Random(0)
    for _ in range(8):
        words = start + generator.sample(THEIRS, generator.randint(1, len(THEIRS)))
        assert parse(ours + words) == {**alone, "words": tuple(words)}


def test_the_two_forms():
    reference, candidate = commands("check -n 4 train.py --batch {32/n}")
    assert (reference.argv, reference.processes) == ((sys.executable, "train.py", "--batch", "32"), 1)
    assert (candidate.argv[-1], candidate.processes) == ("8", 4)
    assert [side.argv[1:] for side in commands("check -n 4 --reference-n 2 -m a.b {n} {seed}", seed=7)] == [
        ("-m", "a.b", "2", "7"),
        ("-m", "a.b", "4", "7"),
    ]
    reference, candidate = commands("check --reference 'python train.py --help' --candidate 'A=1 python train.py'")
    assert (reference.argv[1:], candidate.env, candidate.processes) == (("train.py", "--help"), {"A": "1"}, None)
    line = "check -n 4 --reference 'python train.py {8/n}' --candidate 'python train.py {n} {8/n}'"
    assert [side.argv[2:] for side in commands(line)] == [("8",), ("4", "2")]


def test_a_recorded_command_arrives_as_typed():
    words = ["{n}", "{{n}}", "${n}", "f'{seed} {32/n}'", *THEIRS]
    command = given_command(["A=b c", sys.executable, "train.py", *words], "")
    assert (command.env, list(command.argv[2:])) == ({"A": "b c"}, words)


def test_flags_lie_over_the_settings_file(project):
    def settings(flags):
        given = parse(["check", *flags.split(), "train.py"])
        return settings_from(given["running"], given["judging"], given["extras"])

    assert settings("") == Settings()
    flags = (
        "--max-samples 0 --timeout 1.5 --no-replay --replay-steps 2 --no-require-proof --fix --precision tpu "
        "--template a --template b --scratch s --diff --repro r.py --resume-at 4 --keep k"
    )
    paths = {"templates": (project / "a", project / "b"), "scratch": project / "s", "repro": project / "r.py"}
    limits = {"max_samples": 0, "timeout": 1.5, "replay_steps": 2, "resume_at": 4}
    switches = {"replay": False, "require_proof": False, "fix": True, "diff": True}
    assert settings(flags) == Settings(precision="tpu", keep=project / "k", **limits, **switches, **paths)
    (project / "samerun.toml").write_text("replay = false\nrequire-proof = false\nfix = true")
    assert settings("--replay --require-proof") == Settings(fix=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chek", "Did you mean `check`?"),
        ("-n 2 train.py", "a command comes first"),
        ("check", "nothing to run"),
        ("check train.py -n 2", "Put `-n N` before 'train.py'"),
        ("check -n 0 train.py", "1 or more, not 0"),
        ("check -n two train.py", "two"),
        ("check -n 2 --jsn out.json train.py", "--jsn"),
        ("check -n 2 missing.py", "missing.py"),
        ("check -n 4 train.py {30/n}", "remainder"),
        ("check -n 2 --timeout -1 train.py", "--timeout must be a number of seconds above 0"),
        ("check --reference 'python train.py'", "--candidate is missing"),
        ("check --reference python train.py --candidate python train.py", "Put each command in quotes"),
        ("check -n 2 --reference 'python train.py' --candidate 'python train.py'", "-n starts no processes"),
        ("check -n 2 --json nowhere/out.json train.py", "there is no folder nowhere"),
        ("check -n 2 --html . train.py", "--html: cannot write ."),
        ("check -n 2 --repro nowhere/r.py train.py", "--repro: cannot write"),
        ("check -n 2 --json out --html ./out train.py", "Give each its own file"),
        ("check -n 2 --json train.py train.py", "looks like your script"),
        ("check -n 2 --json notes.json train.py", "notes.json exists, and is not a report"),
        ("report --json nowhere/out.json record", "there is no folder nowhere"),
        ("report a b c", "c"),
        ("record -- python train.py", "--output"),
        ("record -o out", "nothing to run"),
        ("run -- python train.py", "needs --fix"),
        ("check -n 2 \x1b[2J.py", "\\x1b[2J.py"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(project, capsys, line, message):
    (project / "notes.json").write_text('{"format": 1, "version": "2", "lr": 0.1}')
    before = {file: file.read_bytes() for file in project.iterdir()}
    assert main(shlex.split(line)) == 2
    output, error = capsys.readouterr()
    assert (output, error.count("\n")) == ("", 1)
    assert error.startswith("samerun: error: ")
    assert message in error
    assert {file: file.read_bytes() for file in project.iterdir()} == before


@pytest.mark.parametrize("name", [command.__name__ for command in app.COMMANDS])
def test_every_command_has_help(capsys, name):
    assert main([name, "--help"]) == 0
    assert f"samerun {name}" in capsys.readouterr().out
