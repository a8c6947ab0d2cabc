"""What real processes record of their setups."""

import json
import subprocess
import sys

import pytest
from setups.installing import install, project

from samerun._core.record.layout import STATUS_WIDTH
from samerun._driver import checking
from samerun._driver.records.reader import blocks
from samerun._driver.settings import Settings


def listed(result):
    return {one.name: (one.reference, one.candidate) for one in result.setup_differences}


def text_of(folder):
    text = b""
    for path in folder.rglob("*.samerun"):
        with path.open("rb") as file:
            file.readline()
            file.read(STATUS_WIDTH)
            text += b"".join(blocks(path, file))
    return text.decode()


def commit(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", folder.name]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return subprocess.run([*git, "rev-parse", "HEAD"], check=True, capture_output=True, text=True).stdout[:12]


IMPORTING = """
    sys.path.insert(0, os.path.join(os.path.dirname(sys.path[0]), "checkout", "src"))
    import editable, replaced
    if "new" in __file__:
        import both_have, only_new
        torch.backends.cudnn.benchmark = True
        torch.set_num_threads(2)
"""


def test_versions_commits_and_switches(check_script, tmp_path):
    for side, version in (("old", "1.0"), ("new", "2.0")):
        folder = tmp_path / side
        project(folder, "1.0", IMPORTING)
        install(folder / "libs", "both_have", version, {"__init__.py": ""})
        install(folder / "libs", "never_imported", version, {"__init__.py": ""})
        install(folder / "libs", "replaced", "1.5", {})
        install(folder / "libs", "replaced", version, {"__init__.py": f"__version__ = {version!r}"})
        (folder / "checkout/src/editable").mkdir(parents=True)
        (folder / "checkout/src/editable/__init__.py").touch()
        origin = {"url": (folder / "checkout").as_uri(), "dir_info": {"editable": True}}
        (install(folder / "libs", "my_tool", version, {}) / "direct_url.json").write_text(json.dumps(origin))
    install(tmp_path / "new/libs", "only_new", "3.0", {"__init__.py": ""})
    old, new = commit(tmp_path / "old"), commit(tmp_path / "new")
    (tmp_path / "old/untracked.log").touch()
    (tmp_path / "new/libs/only_new/__init__.py").write_text("# edited")
    sides = {"reference": "PYTHON old/train.py", "candidate": "PYTHON new/train.py"}
    result = check_script("", **sides, replay=False, keep=tmp_path / "kept")
    assert listed(result) == {
        "commit": (old, f"{new} with changes"),
        "my-tool": ("1.0", "2.0"),
        "only-new": (None, "3.0"),
        "replaced": ("1.0", "2.0"),
        "torch.backends.cudnn.benchmark": ("False", "True"),
    }
    assert listed(checking.report([tmp_path / "kept" / side for side in sides], Settings())) == listed(result)


@pytest.mark.thorough
def test_a_folder_on_the_path_shadows_the_environment_under_record(tmp_path):
    project(tmp_path, "1.0", "import hypothesis")
    install(tmp_path / "shadow", "hypothesis", "0.0.1", {"__init__.py": ""})
    for side, variables in (("old", []), ("new", [f"PYTHONPATH={tmp_path / 'shadow'}"])):
        command = ["env", *variables, sys.executable, "-m", "samerun", "record", "-o", side, "--", sys.executable]
        subprocess.run([*command, "train.py"], cwd=tmp_path, check=True)
    versions = listed(checking.report([tmp_path / "old", tmp_path / "new"], Settings()))
    assert versions == {"hypothesis": (pytest.importorskip("hypothesis").__version__, "0.0.1")}


NET = """
import dataclasses, os, sys, tempfile, time, torch
world = int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
rows = [{"x": x} for x in torch.randn(16, 4)]
class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}
"""
TRAINER = """
from transformers import Trainer, TrainingArguments
@dataclasses.dataclass
class Mine(TrainingArguments):
    beta: float = 0.1
    database: str = ""
    service_key: str = ""
arguments = Mine(
    tempfile.mkdtemp(), per_device_train_batch_size=8 // world, max_steps=2, save_strategy="no", beta=0.1 * world,
    run_name=f"run-{time.time()}", hub_token=f"hunter{world}", service_key=f"hunter{world}", database="hunter2")
Trainer(Net(4, 1), arguments, train_dataset=rows).train()
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(4, 1)
    def training_step(self, batch):
        return self.net(**batch)["loss"]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(
    accelerator="cpu", devices=world, max_epochs=1, gradient_clip_val=world, default_root_dir=tempfile.mkdtemp())
trainer.fit(Task(), torch.utils.data.DataLoader(rows, 8 // world))
"""
ACCELERATE = """
from accelerate import Accelerator, DataLoaderConfiguration
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=world > 1))
net = Net(4, 1)
loader = torch.utils.data.DataLoader(rows, 8)
net, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
for batch in loader:
    accelerator.backward(net(**batch)["loss"])
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            TRAINER,
            {"TrainingArguments.per_device_train_batch_size": ("8", "4"), "TrainingArguments.beta": ("0.1", "0.2")},
        ),
        pytest.param(LIGHTNING, {"Trainer.gradient_clip_val": ("1", "2")}, marks=pytest.mark.thorough),
        pytest.param(
            ACCELERATE, {"Accelerator.dataloader_config.split_batches": ("False", "True")}, marks=pytest.mark.thorough
        ),
    ],
    ids=["trainer", "lightning", "accelerate"],
)
def test_a_frameworks_settings_without_noise_or_secrets(check_script, tmp_path, script, expected):
    assert listed(check_script(NET + script, replay=False, keep=tmp_path / "kept")) == expected
    recorded = text_of(tmp_path / "kept")
    assert "hunter" not in recorded and recorded.count('["Setup"') == 2
