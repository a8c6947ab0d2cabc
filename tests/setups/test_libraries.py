"""A cause inside a library is named there, and a library is not blamed for what the user did."""

import json
from pathlib import Path

import pytest
from setups.installing import install, project
from verdicts import assert_clean, assert_names, assert_same

from samerun._driver.report.json import to_json
from samerun._driver.report.terminal import to_text

SHIFTED = {"targets": "y.roll(1)"}
ACCUMULATING = "--size 4 --parts 2"


@pytest.fixture
def upgrade(check_script, tmp_path):
    """Release 1.0 is correct, and 1.1 has `faults`."""

    def check(arguments="", more=("", ""), **faults):
        project(tmp_path / "old", "1.0", more[0])
        project(tmp_path / "new", "1.1", more[1], **faults)
        return check_script("", reference="PYTHON old/train.py", candidate=f"PYTHON new/train.py {arguments}")

    return check


@pytest.fixture
def divide(check_script, tmp_path):
    """One release, with whole batches and with halves."""

    def check(arguments="", both="", more="", **faults):
        project(tmp_path / "one", "1.1", more, **faults)
        whole = f"PYTHON one/train.py {both}"
        return check_script("", reference=whole, candidate=f"{whole} {ACCUMULATING} {arguments}")

    return check


def assert_inside(finding, name, file, words):
    library = finding.library
    assert f"{library.name} {library.version}" == name and name in finding.message
    assert Path(library.location.file).name == file
    assert words in Path(library.location.file).read_text().splitlines()[library.location.line - 1]


def test_a_release_that_changes_the_loss(upgrade):
    result = upgrade("", **SHIFTED)
    finding = assert_names(result, "objective-mismatch", "tinytrain.fit(")
    assert_inside(finding, "tiny-train 1.1", "models.py", "F.cross_entropy")
    assert finding.fix.startswith("install `tiny-train==1.0`") and finding.tried
    assert "return F.cross_entropy(scores, y.roll(1)" in to_text(result, 110)
    document = json.loads(to_json(result))
    assert document["findings"][0]["library"]["reference_version"] == "1.0"
    assert document["findings"][0]["library"]["location"]["file"] == "new/libs/tinytrain/models.py"
    assert document["setup_differences"] == [
        {"kind": "package", "name": "tiny-train", "reference": "1.0", "candidate": "1.1"}
    ]


@pytest.mark.thorough
def test_a_release_that_changes_a_layer(upgrade):
    finding = assert_names(upgrade(scores="self.layer(x[:, [1, 0, 2, 3]])"), "step-mismatch", "tinytrain.Tagger(")
    assert_inside(finding, "tiny-train 1.1", "models.py", "x[:, [1, 0, 2, 3]]")


def test_a_release_that_changes_nothing_is_listed_and_proved(upgrade):
    result = upgrade()
    assert_same(result)
    assert [difference.name for difference in result.setup_differences] == ["tiny-train"]


@pytest.mark.parametrize(
    "change",
    [
        {"arguments": "--smoothing 0.2"},
        pytest.param({"more": ("", "model.smoothing = 0.2")}, marks=pytest.mark.thorough),
    ],
)
def test_the_users_own_change_beside_an_upgrade(upgrade, change):
    (finding,) = upgrade(**change).findings
    assert finding.library is None and "tiny-train" not in finding.message
    assert finding.fix.startswith("use 0;") and "either may be the cause" in finding.evidence["versions"]


def test_a_fault_that_the_reference_has_too_did_not_come_with_the_upgrade(check_script, tmp_path):
    frozen = "model.register_forward_pre_hook(lambda _, given: (torch.manual_seed(1), None)[1])"
    for side, version in (("old", "1.0"), ("new", "1.1")):
        project(tmp_path / side, version, frozen, scores="self.layer(F.dropout(x))")
    result = check_script(
        "", reference="PYTHON old/train.py --rows 160", candidate="PYTHON new/train.py --rows 160", replay=False
    )
    assert [(finding.code, finding.library) for finding in result.findings] == [("frozen-noise", None)]
    assert "tiny-train" not in result.findings[0].fix


CONFIGURED = """
import json
config = json.load(open(os.path.join(os.path.dirname(sys.path[0]), "config.json")))
model.smoothing = config["smoothing"]
torch.backends.cudnn.benchmark = bool(config["smoothing"])
"""


def test_a_setting_that_differs_may_come_from_the_users_file(upgrade, tmp_path):
    for side, smoothing in (("old", 0.0), ("new", 0.2)):
        (tmp_path / side).mkdir()
        (tmp_path / side / "config.json").write_text(json.dumps({"smoothing": smoothing}))
    (finding,) = upgrade(more=(CONFIGURED, CONFIGURED)).findings
    assert finding.library is None and "differ in their settings too" in finding.evidence["versions"]


def test_a_loop_that_never_divides(divide):
    finding = assert_names(divide(divisor="1"), "gradient-scale", "tinytrain.fit(")
    assert_inside(finding, "tiny-train 1.1", "models.py", "F.cross_entropy")
    assert finding.fix.startswith("divide the batch as the reference does")


@pytest.mark.thorough
def test_a_loop_that_takes_a_mean_of_means(divide):
    finding = assert_names(divide(more="y[::3] = -100"), "loss-weighting", "tinytrain.fit(")
    assert_inside(finding, "tiny-train 1.1", "models.py", "F.cross_entropy")


OWN_LOSS = """
class Own(tinytrain.Tagger):
    def forward(self, x, y):
        return torch.nn.functional.cross_entropy(self.layer(x), y, reduction="{}")
model = Own(0)
"""


def test_a_short_last_step_is_the_loops_fault_under_the_users_loss_too(divide):
    result = divide(both="--rows 36", more=OWN_LOSS.format("mean"), divisor="parts")
    finding = assert_names(result, "gradient-scale", "tinytrain.fit(")
    assert_inside(finding, "tiny-train 1.1", "loop.py", "/ parts")


@pytest.mark.parametrize(
    "own",
    [
        {"more": OWN_LOSS.format("sum")},
        {"more": "def before_step(model):\n    for p in model.parameters():\n        p.grad.div_(args.parts)"},
        pytest.param(
            {"arguments": "--halve 2", "more": "model.smoothing = args.halve / 8"}, marks=pytest.mark.thorough
        ),
    ],
)
def test_what_the_user_does_under_a_librarys_loop(divide, own):
    (finding,) = divide(**own).findings
    assert finding.library is None and "tiny-train" not in finding.message + finding.fix


LOADER = """
from torch.utils.data import DataLoader

class DataLoaderShard(DataLoader):
    iteration = 0

    def set_epoch(self, epoch):
        self.iteration = epoch
        {passing_on}

    def __iter__(self):
        self.set_epoch(self.iteration)
        yield from super().__iter__()
        self.iteration += 1
"""
SHUFFLING = """
import importlib, sys, torch
sys.path.insert(0, "libs")
Loader = importlib.import_module("accelerate.data_loader").DataLoaderShard
class Shuffled(torch.utils.data.Sampler):
    shuffle, epoch = True, 0
    def set_epoch(self, epoch):
        {keeping}
    def __len__(self):
        return 16
    def __iter__(self):
        return iter(torch.randperm(16, generator=torch.Generator().manual_seed(self.epoch)).tolist())
torch.manual_seed(0)
x, model, sampler = torch.randn(16, 4), torch.nn.Linear(4, 1), Shuffled()
optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), Loader(x, 4, sampler=sampler)
for epoch in range(3):
    {each_epoch}
    for batch in loader:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
PASSING_ON = "self.sampler.set_epoch(epoch)"


@pytest.fixture
def shuffle(check_script, tmp_path):
    def check(passing_on=PASSING_ON, keeping="self.epoch = epoch", each_epoch="loader.set_epoch(epoch)"):
        files = {"__init__.py": "", "data_loader.py": LOADER.format(passing_on=passing_on)}
        install(tmp_path / "libs", "accelerate", "0.1", files)
        script = SHUFFLING.format(keeping=keeping, each_epoch=each_epoch)
        return check_script(script, reference="PYTHON train.py", candidate="PYTHON train.py", replay=False)

    return check


def test_a_loader_that_keeps_the_epoch_to_itself(shuffle):
    finding = assert_names(shuffle(passing_on="pass"), "repeated-order", "for batch in loader")
    assert_inside(finding, "accelerate 0.1", "data_loader.py", "def set_epoch")


def test_a_new_loader_that_sets_the_sampler_back(shuffle):
    result = shuffle(each_epoch="loader = Loader(x, 4, sampler=sampler); sampler.set_epoch(epoch)")
    finding = assert_names(result, "repeated-order", "for batch in loader")
    assert_inside(finding, "accelerate 0.1", "data_loader.py", "self.set_epoch(self.iteration)")


def test_a_sampler_that_ignores_the_epoch_is_the_users(shuffle):
    assert assert_names(shuffle(keeping="pass"), "repeated-order", "for batch in loader").library is None


@pytest.mark.thorough
@pytest.mark.parametrize(
    "cured",
    [
        {"passing_on": "pass", "each_epoch": "sampler.set_epoch(epoch)"},
        {"each_epoch": "loader = Loader(x, 4, sampler=sampler); loader.set_epoch(epoch)"},
    ],
)
def test_the_fixes_for_a_lost_epoch_work(shuffle, cured):
    assert_clean(shuffle(**cured))


@pytest.mark.thorough
def test_a_loop_that_ends_early_under_accumulation_is_not_told_to_ask_for_the_same_length(divide):
    finding = assert_names(divide(taken="batches // parts"), "length-mismatch", "fit(")
    assert "if there is none, tiny-train 1.1 miscounts" in finding.fix and finding.library is None
