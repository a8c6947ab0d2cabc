"""The API where people call it: in a real pytest session, and in a real notebook kernel."""

import html
import os
import subprocess
import sys
import textwrap

import nbformat
from nbclient import NotebookClient

TRAIN = """\
def train(dropout):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    torch.manual_seed(0)  # <b>one seed</b>
    world = dist.get_world_size()
    loader = torch.utils.data.DataLoader(torch.randn(32, 4)[dist.get_rank() :: world], 8 // world)
    model = torch.nn.parallel.DistributedDataParallel(build(torch.nn, dropout))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""
BUILD = """\
def build(nn, dropout):
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(dropout), nn.Linear(16, 1))
"""


def test_the_fixture_fails_with_the_findings(tmp_path):
    tests = """
        def test_plain(samerun):
            samerun.assert_same(train, [0.0], replay=False, require_proof=False)

        def test_dropout(samerun):
            samerun.assert_same(train, [0.5], replay=False)
    """
    (tmp_path / "test_library.py").write_text(TRAIN + BUILD + textwrap.dedent(tests))
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "1 failed, 1 passed" in done.stdout, done.stdout
    assert "AssertionError: different: shared-noise" in done.stdout
    assert "--> test_library.py:6" in done.stdout
    assert "checker.py" not in done.stdout


def test_a_function_from_a_cell_is_checked_and_shown_inline(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    # One launcher for both checks, only to save the test a second import of torch.
    shared = "from samerun._driver import api, launch; samerun = api.Checker(launch.Launcher())"
    cells = [shared, BUILD, TRAIN, "samerun.check(train, [0.5], replay=False)", "samerun.check(train, ['half'])"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(
        notebook, allow_errors=True, startup_timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()

    [shown], [failure] = (cell.outputs for cell in notebook.cells[-2:])
    text, page = shown.data["text/plain"], html.unescape(shown.data["text/html"])
    assert "error[shared-noise]" in text
    assert "--> Cell In[3]:6" in text
    assert "torch.manual_seed(0)" in text
    assert "Cell In[3]:6" in page
    assert "<svg" in page
    assert "&lt;b&gt;one seed" in page
    assert failure.ename == "SamerunError"
    assert 'File "Cell In[2]", line 2, in build\n    return nn.Sequential' in failure.evalue
