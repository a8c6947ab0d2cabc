import json
import subprocess
import sys
from pathlib import Path

import pytest
from programs import lines, program
from verdicts import assert_same, part

from samerun._agent import manifest

WRITER = "class SummaryWriter:\n    def {}(self, *args): ...\n"


@pytest.fixture(scope="module")
def hooks(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("every_hook.py"), tmp_path_factory.mktemp("hooks")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_no_installed_library_lacks_a_target(hooks):
    assert hooks["missing"] == {}


@pytest.mark.parametrize("package", ["accelerate", "transformers", "lightning", "pytorch_lightning", "safetensors"])
def test_every_hook_of_an_installed_framework_attaches(hooks, package):
    """Accelerate is imported first, so its own `import torch` installs samerun while it is half imported."""
    wanted = {target for target in hooks["layers"] if target.startswith(f"{package}.")}
    assert wanted
    assert wanted <= set(hooks["attached"])


def test_the_manifest_lists_exactly_the_hooks_that_a_proof_rests_on(hooks):
    proving = {target for target, layer in hooks["layers"].items() if layer in ("RECORDER", "REPLAY")}
    assert proving <= manifest.NEEDED.keys() <= hooks["layers"].keys()


def with_a_library(check_script, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    package = Path(next(iter(files))).parts[0]
    importing = lines(f"sys.path.insert(0, {str(folder)!r})", f"import {package}", "torch.manual_seed(7 + rank)")
    return check_script(program(seed=importing))


@pytest.mark.parametrize("module, method", [("writer", "log_scalar"), ("writing", "add_scalar")])
def test_a_target_that_a_library_has_renamed_leaves_its_part_unverified(check_script, tmp_path, module, method):
    files = {"tensorboardX/__init__.py": f"from . import {module}", f"tensorboardX/{module}.py": WRITER.format(method)}
    result = with_a_library(check_script, tmp_path / "site-packages", files)
    assert result.verdict == "unproven"
    assert [row.part for row in result.coverage if row.status == "unverified"] == ["evaluation"]
    assert "`tensorboardX.writer.SummaryWriter.add_scalar`" in part(result, "evaluation").reason


def test_a_folder_of_the_script_that_is_named_like_a_library_lacks_nothing(check_script, tmp_path):
    files = {"tensorboardX/__init__.py": "from . import writer", "tensorboardX/writer.py": WRITER.format("write")}
    result = with_a_library(check_script, tmp_path, files)
    assert_same(result)
    assert result.notices == ()
