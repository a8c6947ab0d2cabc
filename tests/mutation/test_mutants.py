"""A slice of benchmarks/mutants.py, and tests of the mutator and the ground truth that it rests on."""

import ast
import itertools

import pytest
from mutation.mutating import mutations
from mutation.scoring import SCRIPTS, drawn, score, score_original, with_effects
from mutation.truth import COUNTING, Truth

# It imports no framework, which would take most of the slice's time.
SLICE = ("diffusion",)


@pytest.fixture(scope="module")
def truth(warm_launcher, tmp_path_factory):
    return Truth(warm_launcher, tmp_path_factory.mktemp("truth") / "answers.json")


@pytest.mark.parametrize("script", SLICE)
def test_a_script_is_proved_and_its_first_mutants_are_named(script, truth, warm_launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = score_original(script, tmp_path / "original", warm_launcher)
    assert original.verdict == "same", original.report
    own = (mutant for mutant in drawn(seed=0) if mutant.script == script)
    for mutant, effect in with_effects(own, truth, count=2):
        if effect in COUNTING:
            scored = score(mutant.files(), tmp_path / str(mutant.number), warm_launcher)
            assert scored.named, f"line {mutant.mutation.line}: {mutant.mutation}\n{scored.report}"


@pytest.mark.parametrize(
    ("script", "old", "new"),
    [
        ("lightning_self_distilling", "self.print(f", "(f"),
        ("lightning_forecaster", 'self.log("val_mae", 3.0 * F.l1_loss(self.layers(past), future), sync', "dict(sync"),
    ],
    ids=["a value that is collected but not shown", "an evaluation that calls no model"],
)
@pytest.mark.thorough
def test_a_lost_evaluation_is_named(script, old, new, warm_launcher, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [("train.py", SCRIPTS[script]), ("changed.py", SCRIPTS[script].replace(old, new))]
    scored = score(files, tmp_path, warm_launcher)
    assert [found for found, _ in scored.alarms] == ["evaluation-mismatch"], scored.report


NOISY = """
import torch
torch.manual_seed(0)
weight = torch.ones(4, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(3):
    picture = torch.rand(2)
    portions = 1
    for _ in range(portions):
        (torch.randn(16 // portions, 4) @ weight).square().sum().div(16).backward()
    optimizer.step()
    optimizer.zero_grad()
    print("loss every", 1, "val_norm", weight.norm(2).item())
torch.save({"weight": weight}, "final.pt")
"""


@pytest.mark.parametrize(
    ("old", "new", "effect"),
    [
        ("lr=0.1", "lr=0.11", "other weights"),
        ("torch.randn", "torch.rand", "other weights"),
        ("norm(2)", "norm(1)", "other reported values"),
        ('every", 1', 'every", 2', "no effect"),
        ('{"weight": weight}', '{"weight": weight, "buffer": picture}', "no effect"),
        ("rand(2)", "rand(3)", "only other draws"),
        ("portions = 1", "portions = 8", "only other draws"),
        ("ones(4", "ones(5", "does not finish"),
    ],
)
def test_plain_runs_tell_what_a_change_does(truth, old, new, effect):
    assert truth.effect(NOISY, NOISY.replace(old, new)) == effect


def changes(source):
    return {(mutation.kind, mutation.old) for mutation in mutations(source, seed=0)}


def test_numbers_flags_and_calls_are_changed():
    assert changes("y = F.relu(x, inplace=True) * 0.5\nscheduler.step()\n") == {
        ("swap", "F.relu"),
        ("flag", "True"),
        ("number", "0.5"),
        ("removal", "scheduler.step()"),
    }


def test_a_swapped_method_keeps_its_brackets():
    (swap,) = mutations("y = (a < b).sum()", seed=0)
    assert swap.applied("y = (a < b).sum()").startswith("y = (a < b).")


@pytest.mark.parametrize(
    "source",
    [
        "torch.manual_seed(100 + rank)",
        "source = torch.Generator().manual_seed(1)",
        "set_seed(3, device_specific=True)",
        "source = np.random.default_rng(4)",
        "rows = load(seed=1, data_seed=2)",
        "work = dist.broadcast(weight, src=0)",
        "SEED = 7",
        "config = {'seed': 7}",
        "def load(size, seed=1, *, other_seed=2): pass",
    ],
)
def test_seeds_are_left_alone(source):
    assert changes(source) == set()


def test_a_seed_decides_the_mutants():
    first, again, other = (list(itertools.islice(drawn(seed), 50)) for seed in (1, 1, 2))
    assert first == again != other
    assert {mutant.form for mutant in first} == {"file", "folder", "guard"}


def test_every_mutant_is_another_program_with_the_same_lines():
    for mutant in itertools.islice(drawn(seed=0), 160):
        original = SCRIPTS[mutant.script]
        _, (_, candidate) = mutant.files()
        assert ast.dump(ast.parse(candidate)) != ast.dump(ast.parse(original))
        pairs = enumerate(zip(original.splitlines(), candidate.splitlines(), strict=True), start=1)
        assert next(line for line, (old, new) in pairs if old != new) == mutant.mutation.line


@pytest.mark.parametrize(("world", "expected"), [(1, ["é"]), (2, [])])
def test_a_guarded_change_is_seen_only_by_several_processes(world, expected):
    source = f"world = {world}\nseen = []; 'é'; seen.append(\n    'é'\n)\n"
    by_kind = {mutation.kind: mutation for mutation in mutations(source, seed=0)}
    assert not by_kind["number"].can_be_guarded(source)
    assert by_kind["removal"].can_be_guarded(source)
    names = {}
    exec(by_kind["removal"].guarded(source), names)
    assert names["seen"] == expected
